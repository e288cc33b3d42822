#define MODEL_RECORD model_host
#define PLAIN_RUN model_host_run
#define SIZED_RUN model_host_run_sized
#define CODE(name) MODEL_HOST_##name
#include "sized_on_host.h"
