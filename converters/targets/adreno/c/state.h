#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define COUNT_OF(table) ((int)(sizeof table / sizeof *table) - 1)

#ifdef MODEL_CONTEXT_LENGTH
#include "context.h"
#endif

struct model {
    opencl cl;
    handle device, context, queue, programs[COUNT_OF(PROGRAMS) + 1];
    handle memory[COUNT_OF(ALLOCATIONS) + 1];
    struct {
        handle kernel, event;
        size_t items, group_size;
    } launches[COUNT_OF(LAUNCHES) + 1];
    char device_name[256], driver_version[256];
    const char *dot_product;
    int timed, was_cached, has_halves;
    int has_state; /* Zero until a run has cleared the state. */
#ifdef MODEL_CONTEXT_LENGTH
    language_context language;
#endif
#ifdef STAGING_BYTES
    _Alignas(8) char staging[STAGING_BYTES + 1];
#endif
};

#define MODEL_RECORD model
#define NAMED(name) model_##name
#define CODE(name) MODEL_##name
#define ERROR_RECORD model_error
#define DRIVER_STATUS opencl_status
#include "failure.h"

static int opencl_failed(model_error *error, int32_t status, const char *action, const char *subject) {
    const int is_memory = status == CL_MEM_OBJECT_ALLOCATION_FAILURE || status == CL_OUT_OF_HOST_MEMORY ||
                          status == CL_INVALID_BUFFER_SIZE;
    return fail(error, is_memory ? MODEL_OUT_OF_MEMORY : MODEL_OPENCL_ERROR, status, "could not %s %s: OpenCL error %d",
                action, subject, (int)status);
}

/* Returns the whole file, zero-terminated, or null. The caller frees it. */
static char *read_file(const char *folder, const char *name, size_t *bytes) {
    char path[4096], *data = NULL;
    FILE *file = snprintf(path, sizeof path, "%s/%s", folder, name) < (int)sizeof path ? fopen(path, "rb") : NULL;
    if (!file) return NULL;
    const long length = fseek(file, 0, SEEK_END) ? -1 : ftell(file);
    if (length >= 0 && !fseek(file, 0, SEEK_SET) && (data = calloc((size_t)length + 1, 1))) {
        *bytes = (size_t)length;
        if (fread(data, 1, *bytes, file) != *bytes) free(data), data = NULL;
    }
    fclose(file);
    return data;
}
