#define MODEL_RECORD model
#define PLAIN_RUN model_run
#define SIZED_RUN model_run_sized
#define CODE(name) MODEL_##name
#include "sized_on_host.h"
