/* Opens the device, and creates the memory objects and kernels. */
#include <pthread.h>

#include "program.h"

/* A driver sets itself up during its first calls, and PoCL crashes if a second thread calls it meanwhile.
   The symbol is weak, so all models that are linked together share one lock, whatever their prefixes. */
__attribute__((weak)) pthread_mutex_t lowerdeck_opencl_lock = PTHREAD_MUTEX_INITIALIZER;

static int open_first_device(model *self, model_error *error) {
    static const uint64_t best_first[] = {CL_DEVICE_TYPE_GPU, CL_DEVICE_TYPE_ACCELERATOR, CL_DEVICE_TYPE_CPU};
    handle platforms[16];
    uint32_t count = 0;
    int32_t status = self->cl.GetPlatformIDs(16, platforms, &count);
    for (int kind = 0; kind < 3; ++kind)
        for (uint32_t i = 0; !status && !self->device && i < count && i < 16; ++i)
            if (self->cl.GetDeviceIDs(platforms[i], best_first[kind], 1, &self->device, NULL)) self->device = NULL;
    if (!self->device) return fail(error, MODEL_NO_DEVICE, status, "there is no OpenCL device");
    self->context = self->cl.CreateContext(NULL, 1, &self->device, NULL, NULL, &status);
    return self->context ? MODEL_OK : opencl_failed(error, status, "open", "the device");
}

static int adopt_context(model *self, handle context, model_error *error) {
    handle devices[64];
    const int32_t status = self->cl.GetContextInfo(context, CL_CONTEXT_DEVICES, sizeof devices, devices, NULL);
    if (status) return fail(error, MODEL_BAD_ARGUMENT, status, "the context is not a cl_context");
    self->device = devices[0];
    self->cl.RetainContext(self->context = context);
    return MODEL_OK;
}

static int adopt_queue(model *self, const model_config *config, model_error *error) {
    handle context = NULL;
    uint64_t properties = 0;
    const int32_t status = self->cl.GetCommandQueueInfo(config->queue, CL_QUEUE_CONTEXT, sizeof context, &context, NULL);
    if (status) return fail(error, MODEL_BAD_ARGUMENT, status, "the queue is not a cl_command_queue");
    if (config->context && config->context != context)
        return fail(error, MODEL_BAD_ARGUMENT, 0, "the queue belongs to another context");
    self->cl.GetCommandQueueInfo(config->queue, CL_QUEUE_PROPERTIES, sizeof properties, &properties, NULL);
    if (properties & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE)
        return fail(error, MODEL_BAD_ARGUMENT, 0, "the queue is out of order, and the kernels must run in order");
    self->cl.GetCommandQueueInfo(config->queue, CL_QUEUE_DEVICE, sizeof self->device, &self->device, NULL);
    self->cl.RetainContext(self->context = context);
    self->cl.RetainCommandQueue(self->queue = config->queue);
    return MODEL_OK;
}

static int open_device(model *self, const model_config *config, model_error *error) {
    const char *missing = load_opencl(&self->cl, config->opencl_library);
    if (missing) return fail(error, MODEL_NO_DEVICE, 0, "OpenCL can't be loaded: %s was not found", missing);
    const int code = config->queue     ? adopt_queue(self, config, error)
                     : config->context ? adopt_context(self, config->context, error)
                                       : open_first_device(self, error);
    if (code) return code;
    self->cl.GetDeviceInfo(self->device, CL_DEVICE_NAME, sizeof self->device_name - 1, self->device_name, NULL);
    self->cl.GetDeviceInfo(self->device, CL_DRIVER_VERSION, sizeof self->driver_version - 1, self->driver_version, NULL);
    self->has_halves = has_extension(self, "cl_khr_fp16");
    if (COMPUTES_HALVES && !self->has_halves)
        return fail(error, MODEL_NO_DEVICE, 0, "%s has no cl_khr_fp16, which arithmetic=half needs", self->device_name);
    int32_t status = 0;
    const uint64_t properties = (self->timed = config->timed) ? CL_QUEUE_PROFILING_ENABLE : 0;
    if (!self->queue) self->queue = self->cl.CreateCommandQueue(self->context, self->device, properties, &status);
    return self->queue ? MODEL_OK : opencl_failed(error, status, "make a queue on", self->device_name);
}

static uint64_t bytes_of(const allocation *wanted) {
    const uint32_t type = wanted->channel_type;
    const uint64_t texel = type == CL_FLOAT || type == CL_SIGNED_INT32 ? 16 : type == CL_HALF_FLOAT ? 8 : 4;
    return wanted->width * wanted->height * (type ? texel : 1);
}

static int allocate(model *self, const char *weights, model_error *error) {
    size_t widest = 0, tallest = 0;
    uint64_t largest = 0;
    self->cl.GetDeviceInfo(self->device, CL_DEVICE_MAX_MEM_ALLOC_SIZE, sizeof largest, &largest, NULL);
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
        if (bytes_of(wanted) > largest)
            return fail(error, MODEL_OUT_OF_MEMORY, 0, "a tensor takes %llu bytes, and %s allocates %llu at most",
                        (unsigned long long)bytes_of(wanted), self->device_name, (unsigned long long)largest);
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
        const handle kernel = self->cl.CreateKernel(self->programs[plan->program], plan->kernel, &status);
        self->launches[i].kernel = kernel;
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
