#include "program.h"

static int open_device(model *self, const model_config *config, model_error *error) {
    static const uint64_t best_first[] = {CL_DEVICE_TYPE_GPU, CL_DEVICE_TYPE_ACCELERATOR, CL_DEVICE_TYPE_CPU};
    const char *missing = load_opencl(&self->cl, config->opencl_library);
    if (missing) return fail(error, MODEL_NO_DEVICE, 0, "OpenCL can't be loaded: %s was not found", missing);
    handle platforms[16];
    uint32_t count = 0;
    int32_t status = self->cl.GetPlatformIDs(16, platforms, &count);
    for (int kind = 0; kind < 3; ++kind)
        for (uint32_t i = 0; !status && !self->device && i < count && i < 16; ++i)
            if (self->cl.GetDeviceIDs(platforms[i], best_first[kind], 1, &self->device, NULL)) self->device = NULL;
    if (!self->device) return fail(error, MODEL_NO_DEVICE, status, "there is no OpenCL device");
    self->cl.GetDeviceInfo(self->device, CL_DEVICE_NAME, sizeof self->device_name - 1, self->device_name, NULL);
    self->context = self->cl.CreateContext(NULL, 1, &self->device, NULL, NULL, &status);
    if (!self->context) return opencl_failed(error, status, "open", self->device_name);
    self->timed = config->timed;
    self->queue =
        self->cl.CreateCommandQueue(self->context, self->device, self->timed ? CL_QUEUE_PROFILING_ENABLE : 0, &status);
    return self->queue ? MODEL_OK : opencl_failed(error, status, "make a queue on", self->device_name);
}

static int allocate(model *self, const char *weights, model_error *error) {
    size_t widest = 0, tallest = 0;
    self->cl.GetDeviceInfo(self->device, CL_DEVICE_IMAGE2D_MAX_WIDTH, sizeof widest, &widest, NULL);
    self->cl.GetDeviceInfo(self->device, CL_DEVICE_IMAGE2D_MAX_HEIGHT, sizeof tallest, &tallest, NULL);
    for (int i = 0; i < COUNT_OF(ALLOCATIONS); ++i) {
        const allocation *wanted = &ALLOCATIONS[i];
        const char *data = wanted->weights_offset == NOT_A_WEIGHT ? NULL : weights + wanted->weights_offset;
        const uint64_t flags = data ? CL_MEM_READ_ONLY | CL_MEM_COPY_HOST_PTR : CL_MEM_READ_WRITE;
        const image_format format = {CL_RGBA, wanted->channel_type};
        const image_description image = {
            .type = CL_MEM_OBJECT_IMAGE2D, .width = wanted->width, .height = wanted->height};
        int32_t status = 0;
        if (!wanted->width) continue;
        if (wanted->channel_type && (wanted->width > widest || wanted->height > tallest))
            return fail(error, MODEL_NO_DEVICE, 0, "%s has no images of %zu by %zu; convert with storage=buffer",
                        self->device_name, image.width, image.height);
        self->memory[i] = wanted->channel_type
                              ? self->cl.CreateImage(self->context, flags, &format, &image, data, &status)
                              : self->cl.CreateBuffer(self->context, flags, wanted->width, data, &status);
        if (!self->memory[i])
            return opencl_failed(error, status, "allocate", wanted->channel_type ? "an image" : "a buffer");
    }
    return MODEL_OK;
}

static int prepare_launches(model *self, model_error *error) {
    size_t item_limits[16] = {1};
    self->cl.GetDeviceInfo(self->device, CL_DEVICE_MAX_WORK_ITEM_SIZES, sizeof item_limits, item_limits, NULL);
    for (int i = 0; i < COUNT_OF(LAUNCHES); ++i) {
        const launch *plan = &LAUNCHES[i];
        int32_t status = 0;
        size_t size = plan->group_size, limit = 1;
        const handle kernel = self->launches[i].kernel = self->cl.CreateKernel(self->program, plan->kernel, &status);
        if (!kernel) return fail(error, MODEL_BAD_FILE, status, "kernels.cl has no kernel %s", plan->kernel);
        for (int n = 0; n < plan->argument_count && !status; ++n)
            status = self->cl.SetKernelArg(kernel, (uint32_t)n, sizeof(handle),
                                           &self->memory[ARGUMENTS[plan->first_argument + n]]);
        /* A kernel that needs many registers has a lower limit than the device. */
        if (!status)
            status = self->cl.GetKernelWorkGroupInfo(kernel, self->device, CL_KERNEL_WORK_GROUP_SIZE, sizeof limit,
                                                     &limit, NULL);
        if (status) return opencl_failed(error, status, "prepare", plan->name);
        while (size > 1 && (size > limit || size > item_limits[0])) size /= 2;
        self->launches[i].group_size = size;
        self->launches[i].items = (plan->counts_groups ? plan->count : (plan->count + size - 1) / size) * size;
    }
    return MODEL_OK;
}

static int set_up(model *self, const model_config *config, model_error *error) {
    if (!config->kernels || !config->kernels_bytes) return fail(error, MODEL_BAD_FILE, 0, "kernels.cl can't be read");
    if (!config->weights && MODEL_WEIGHTS_BYTES > 0) return fail(error, MODEL_BAD_FILE, 0, "weights.bin can't be read");
    if (config->weights_bytes != MODEL_WEIGHTS_BYTES)
        return fail(error, MODEL_BAD_FILE, 0, "weights.bin has %zu bytes, not %llu", config->weights_bytes,
                    (unsigned long long)MODEL_WEIGHTS_BYTES);
    int code = open_device(self, config, error);
    if (!code) code = allocate(self, config->weights, error);
    if (!code && COUNT_OF(LAUNCHES) > 0) code = build_program(self, config, error);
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

static void forget_event(model *self, int number) {
    if (self->launches[number].event) self->cl.ReleaseEvent(self->launches[number].event);
    self->launches[number].event = NULL;
}

/* After a failure the two functions below do nothing and every flag is false, so the program runs out. */
typedef struct {
    model *self;
    model_error *error;
    int code;
} run_state;

static void enqueue_launches(run_state *run, int first, int end) {
    model *self = run->self;
    for (int i = first; i < end && !run->code; ++i) {
        forget_event(self, i);
        const int32_t status = self->cl.EnqueueNDRangeKernel(
            self->queue, self->launches[i].kernel, 1, NULL, &self->launches[i].items, &self->launches[i].group_size, 0,
            NULL, self->timed ? &self->launches[i].event : NULL);
        if (status) run->code = opencl_failed(run->error, status, "launch", LAUNCHES[i].name);
    }
}

/* Waits for the launches so far, and reads the one bool in an allocation. */
static int holds_true(run_state *run, int flag) {
    model *self = run->self;
    unsigned char value = 0;
    if (run->code) return 0;
    const int32_t status = self->cl.EnqueueReadBuffer(self->queue, self->memory[flag], 1, 0, 1, &value, 0, NULL, NULL);
    if (status) run->code = opencl_failed(run->error, status, "read", "a condition");
    return !status && value;
}

/* The model's launches, loops and conditionals. It is generated, at the end of this file. */
static void run_program(run_state *run);

static int enqueue(model *self, const void *const inputs[], void *const outputs[], model_error *error) {
    int32_t status;
    for (int i = 0; i < MODEL_INPUT_COUNT; ++i) {
        if (!self->memory[i]) continue;
        if (!inputs || !inputs[i]) return fail(error, MODEL_BAD_ARGUMENT, 0, "input %d is null", i);
        status = self->cl.EnqueueWriteBuffer(self->queue, self->memory[i], 0, 0, ALLOCATIONS[i].width, inputs[i], 0,
                                             NULL, NULL);
        if (status) return opencl_failed(error, status, "write", "an input");
    }
    for (int i = 0; i < COUNT_OF(LAUNCHES); ++i) forget_event(self, i); /* A launch that is skipped takes no time. */
    run_state run = {self, error, MODEL_OK};
    run_program(&run);
    if (run.code) return run.code;
    for (int i = 0, n = MODEL_INPUT_COUNT; i < MODEL_OUTPUT_COUNT; ++i, ++n) {
        if (!self->memory[n]) continue;
        if (!outputs || !outputs[i]) return fail(error, MODEL_BAD_ARGUMENT, 0, "output %d is null", i);
        status = self->cl.EnqueueReadBuffer(self->queue, self->memory[n], 1, 0, ALLOCATIONS[n].width, outputs[i], 0,
                                            NULL, NULL);
        if (status) return opencl_failed(error, status, "read", "an output");
    }
    return MODEL_OK;
}

int model_run(model *self, const void *const inputs[], void *const outputs[], model_error *error) {
    if (!self) return fail(error, MODEL_BAD_ARGUMENT, 0, "model_run was given no model");
    const int code = enqueue(self, inputs, outputs, error);
    const int32_t status = self->cl.Finish(self->queue); /* After a failure too: the queue may still hold the inputs. */
    return code || !status ? code : opencl_failed(error, status, "finish", "the run");
}

void model_destroy(model *self) {
    if (!self) return;
    for (int i = 0; i < COUNT_OF(LAUNCHES); ++i) {
        forget_event(self, i);
        if (self->launches[i].kernel) self->cl.ReleaseKernel(self->launches[i].kernel);
    }
    for (int i = 0; i < COUNT_OF(ALLOCATIONS); ++i)
        if (self->memory[i]) self->cl.ReleaseMemObject(self->memory[i]);
    if (self->program) self->cl.ReleaseProgram(self->program);
    if (self->queue) self->cl.ReleaseCommandQueue(self->queue);
    if (self->context) self->cl.ReleaseContext(self->context);
    free(self);
}

const char *model_device_name(const model *self) { return self ? self->device_name : ""; }

int model_was_cached(const model *self) { return self && self->was_cached; }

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
