/* The tables that describe a model. Each ends in an unused entry, since C has no empty arrays. */
#include "opencl_api.h"

#define NOT_A_WEIGHT UINT64_MAX

typedef struct {
    uint32_t channel_type; /* The channel type of an RGBA image, or 0 for a buffer of `width` bytes. */
    uint64_t width, height, weights_offset;
} allocation;

typedef struct {
    const char *name, *kernel;
    int program; /* An index into PROGRAMS, which holds the build options that select each program's kernels. */
    uint32_t count, group_size;
    int counts_groups; /* Nonzero if `count` counts work-groups and not work items. */
    int first_argument, argument_count;
} launch;
