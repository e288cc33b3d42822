#define MODEL_RECORD model_host
#define NAMED(name) model_host_##name
#define CODE(name) MODEL_HOST_##name
#include "language.h"
