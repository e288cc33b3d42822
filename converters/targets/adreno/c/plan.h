/* The tables that describe a model. Each ends in an unused entry, since C has no empty arrays. */
#include "opencl_api.h"

#define NOT_A_WEIGHT UINT64_MAX

typedef struct {
    uint32_t channel_type; /* Of an RGBA image. With 0 it is a buffer of `width` bytes. */
    uint64_t width, height, weights_offset;
} allocation;

typedef struct {
    const char *name, *kernel;
    int program; /* In PROGRAMS, which holds the options that choose the kernels of each. */
    uint32_t count, group_size;
    int counts_groups; /* Otherwise `count` is of work items. */
    int first_argument, argument_count;
} launch;
