#define MODEL_RECORD model
#define NAMED(name) model_##name
#define CODE(name) MODEL_##name
#include "language.h"
