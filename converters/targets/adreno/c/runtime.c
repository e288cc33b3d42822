#include "crc32.h"
#include "setup.h"
#include "launches.h"

/* Checks only the first line, so the file may be edited or have other line endings. */
static int is_own_kernel_file(const char *text, size_t bytes) {
    const size_t length = sizeof KERNELS_HEADING - 1;
    for (size_t at = 0; at <= 3 && at + length <= bytes; ++at) /* A byte order mark may come first. */
        if (!memcmp(text + at, KERNELS_HEADING, length)) return 1;
    return 0;
}

static int set_up(model *self, const model_config *config, model_error *error) {
    if (!config->kernels || !config->kernels_bytes) return fail(error, MODEL_BAD_FILE, 0, "kernels.cl can't be read");
    if (!config->weights && MODEL_WEIGHTS_BYTES > 0) return fail(error, MODEL_BAD_FILE, 0, "weights.bin can't be read");
    if (config->weights_bytes != MODEL_WEIGHTS_BYTES)
        return fail(error, MODEL_BAD_FILE, 0, "weights.bin has %zu bytes, not %llu", config->weights_bytes,
                    (unsigned long long)MODEL_WEIGHTS_BYTES);
    if (crc32_of(config->weights, config->weights_bytes) != MODEL_WEIGHTS_CRC32)
        return fail(error, MODEL_BAD_FILE, 0, "weights.bin is damaged, or does not belong to this code");
    if (!is_own_kernel_file(config->kernels, config->kernels_bytes))
        return fail(error, MODEL_BAD_FILE, 0, "kernels.cl does not belong to this code");
    pthread_mutex_lock(&lowerdeck_opencl_lock);
    int code = open_device(self, config, error);
    pthread_mutex_unlock(&lowerdeck_opencl_lock);
    if (!code) code = allocate(self, config->weights, error);
    if (!code) code = build_programs(self, config, error);
    return code ? code : prepare_launches(self, error);
}

int model_create(const model_config *config, model **created, model_error *error) {
    if (created) *created = NULL;
    if (!config || !created) return fail(error, MODEL_BAD_ARGUMENT, 0, "model_create was given a null pointer");
    model *self = calloc(1, sizeof *self);
    if (!self) return fail(error, MODEL_OUT_OF_MEMORY, 0, "out of host memory");
    model_config whole = *config;
    char *kernels = NULL, *weights = NULL;
    if (whole.folder && !whole.kernels)
        whole.kernels = kernels = read_file(whole.folder, "kernels.cl", &whole.kernels_bytes);
    if (whole.folder && !whole.weights)
        whole.weights = weights = read_file(whole.folder, "weights.bin", &whole.weights_bytes);
    const int code = set_up(self, &whole, error);
    free(kernels);
    free(weights);
    if (code)
        model_destroy(self);
    else
        *created = self;
    return code;
}

void model_destroy(model *self) {
    if (!self) return;
    for (int i = 0; i < COUNT_OF(LAUNCHES); ++i) {
        forget_event(self, i);
        if (self->launches[i].kernel) self->cl.ReleaseKernel(self->launches[i].kernel);
    }
    for (int i = 0; i < COUNT_OF(ALLOCATIONS); ++i)
        if (self->memory[i]) self->cl.ReleaseMemObject(self->memory[i]);
    for (int i = 0; i < COUNT_OF(PROGRAMS); ++i)
        if (self->programs[i]) self->cl.ReleaseProgram(self->programs[i]);
    if (self->queue) self->cl.ReleaseCommandQueue(self->queue);
    if (self->context) self->cl.ReleaseContext(self->context);
#ifdef MODEL_EMBEDDING_WIDTH
    free(self->language.rows);
#endif
    free(self);
}

const char *model_device_name(const model *self) { return self ? self->device_name : ""; }

const char *model_driver_version(const model *self) { return self ? self->driver_version : ""; }

int model_was_cached(const model *self) { return self && self->was_cached; }

const char *model_dot_product(const model *self) { return self ? self->dot_product : ""; }

void *model_queue(const model *self) { return self ? self->queue : NULL; }

const char *model_launch_name(int number) {
    return number >= 0 && number < COUNT_OF(LAUNCHES) ? LAUNCHES[number].name : "";
}

float model_launch_seconds(const model *self, int number) {
    uint64_t start = 0, end = 0;
    const handle event = self && number >= 0 && number < COUNT_OF(LAUNCHES) ? self->launches[number].event : NULL;
    if (!event || self->cl.GetEventProfilingInfo(event, CL_PROFILING_COMMAND_START, sizeof start, &start, NULL) ||
        self->cl.GetEventProfilingInfo(event, CL_PROFILING_COMMAND_END, sizeof end, &end, NULL))
        return 0;
    return (float)(end - start) * 1e-9f;
}
