/* Runs a context binary through the user's ONNX Runtime, for benchmark.h.
 *
 * It needs WRAPPER, HTP_ARCH and SOC_MODEL, and the tables INPUTS and OUTPUTS. No header of ONNX Runtime is needed,
 * since its C API is a table of functions to which releases only append. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { /* Places in that table. */
    GET_ERROR_MESSAGE = 2,
    CREATE_ENV = 3,
    CREATE_SESSION = 7,
    RUN = 9,
    CREATE_SESSION_OPTIONS = 10,
    SESSION_GET_INPUT_COUNT = 30,
    SESSION_GET_INPUT_NAME = 36,
    CREATE_TENSOR_WITH_DATA = 49,
    CREATE_CPU_MEMORY_INFO = 69,
    GET_DEFAULT_ALLOCATOR = 78,
    RELEASE_SESSION = 95,
    RELEASE_VALUE = 96,
    ADD_SESSION_CONFIG_ENTRY = 130,
    APPEND_PROVIDER = 216,
    REGISTER_PROVIDER_LIBRARY = 301,
    GET_EP_DEVICES = 303,
    APPEND_PROVIDER_FOR_DEVICES = 304,
    EP_DEVICE_NAME = 312,
};
enum { OLDEST_API = 17, PLUGIN_API = 23, LOG_ERRORS = 3 };
#define PROVIDER "QNNExecutionProvider"
#define PLUGIN "libonnxruntime_providers_qnn.so"

typedef void (*function)(void);
typedef struct {
    const function *(*get_api)(uint32_t version);
    const char *(*get_version)(void);
} api_base;

typedef struct {
    const function *api;
    const char *version;
    void *session, *memory;
    int is_read[MODEL_INPUT_COUNT + 1]; /* The compiler drops an input that nothing reads. */
} bundle;
typedef struct {
    char message[1024];
} bundle_error;
enum { FAILED = 1, NO_DEVICE };

#define API(result, place, ...) ((result(*)(__VA_ARGS__))self->api[place])
/* Returns `code` from the calling function if a call of the API fails. */
#define CHECK(code, call)                                                                     \
    do {                                                                                      \
        const void *status = (call);                                                          \
        if (status) return fail(error, code, API(char *, GET_ERROR_MESSAGE, const void *)(status)); \
    } while (0)

static int fail(bundle_error *error, int code, const char *message) {
    snprintf(error->message, sizeof error->message, "%s", message);
    return code;
}

/* Qualcomm's packages have the provider as a plugin. Microsoft's package for Android has it built in. */
static int append_provider(bundle *self, const api_base *base, void *env, void *options, bundle_error *error) {
    static const char *const keys[] = {"backend_path", "htp_arch", "soc_model", "offload_graph_io_quantization",
                                       "htp_performance_mode"};
    static const char *const values[] = {"libQnnHtp.so", HTP_ARCH, SOC_MODEL, "0", "burst"};
    typedef const char *const *texts;
    const size_t count = sizeof keys / sizeof *keys;
    void *plugin = dlopen(PLUGIN, RTLD_LAZY), *factory = plugin ? dlsym(plugin, "CreateEpFactories") : NULL;
    Dl_info found;
    if (!factory || !dladdr(factory, &found) || !base->get_api(PLUGIN_API)) {
        CHECK(NO_DEVICE, API(void *, APPEND_PROVIDER, void *, const char *, texts, texts, size_t)(options, "QNN", keys,
                                                                                                  values, count));
        return 0;
    }
    void **devices;
    size_t left;
    CHECK(NO_DEVICE,
          API(void *, REGISTER_PROVIDER_LIBRARY, void *, const char *, const char *)(env, PROVIDER, found.dli_fname));
    CHECK(NO_DEVICE, API(void *, GET_EP_DEVICES, void *, void ***, size_t *)(env, &devices, &left));
    while (left && strcmp(API(char *, EP_DEVICE_NAME, void *)(*devices), PROVIDER)) ++devices, --left;
    if (!left) return fail(error, NO_DEVICE, "the QNN provider finds no device");
    CHECK(NO_DEVICE, API(void *, APPEND_PROVIDER_FOR_DEVICES, void *, void *, void **, size_t, texts, texts,
                         size_t)(options, env, devices, 1, keys, values, count));
    return 0;
}

static int find_read_inputs(bundle *self, bundle_error *error) {
    void *allocator;
    size_t count;
    CHECK(FAILED, API(void *, GET_DEFAULT_ALLOCATOR, void **)(&allocator));
    CHECK(FAILED, API(void *, SESSION_GET_INPUT_COUNT, void *, size_t *)(self->session, &count));
    for (size_t number = 0; number < count; ++number) {
        char *name;
        CHECK(FAILED, API(void *, SESSION_GET_INPUT_NAME, void *, size_t, void *, char **)(self->session, number,
                                                                                           allocator, &name));
        for (int i = 0; i < MODEL_INPUT_COUNT; ++i) self->is_read[i] |= !strcmp(name, INPUTS[i].name);
    }
    return 0;
}

static int open_bundle(const char *folder, const char *library, bundle **opened, bundle_error *error) {
    static bundle only;
    bundle *self = *opened = &only;
    setenv("ORT_DISABLE_TELEMETRY", "1", 0);
    void *runtime = dlopen(library ? library : "libonnxruntime.so", RTLD_NOW), *env, *options;
    void *entry = runtime ? dlsym(runtime, "OrtGetApiBase") : NULL;
    if (!entry || !dlopen("libQnnHtp.so", RTLD_LAZY)) return fail(error, NO_DEVICE, dlerror());
    const api_base *base = ((const api_base *(*)(void))entry)();
    self->version = base->get_version();
    if (!(self->api = base->get_api(OLDEST_API))) return fail(error, NO_DEVICE, "its ONNX Runtime is older than 1.17");

    CHECK(FAILED, API(void *, CREATE_ENV, int, const char *, void **)(LOG_ERRORS, "benchmark", &env));
    CHECK(FAILED, API(void *, CREATE_SESSION_OPTIONS, void **)(&options));
    CHECK(FAILED, API(void *, ADD_SESSION_CONFIG_ENTRY, void *, const char *,
                      const char *)(options, "session.disable_cpu_ep_fallback", "1"));
    const int code = append_provider(self, base, env, options, error);
    if (code) return code;
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", folder, WRAPPER);
    CHECK(FAILED, API(void *, CREATE_SESSION, void *, const char *, void *, void **)(env, path, options, &self->session));
    CHECK(FAILED, API(void *, CREATE_CPU_MEMORY_INFO, int, int, void **)(0, 0, &self->memory));
    return find_read_inputs(self, error);
}

static int wrap(bundle *self, const tensor *info, const void *data, void **value, bundle_error *error) {
    CHECK(FAILED, API(void *, CREATE_TENSOR_WITH_DATA, void *, const void *, size_t, const int64_t *, size_t, int,
                      void **)(self->memory, data, info->bytes, info->shape, info->rank, info->type, value));
    return 0;
}

static int run_bundle(bundle *self, const void *const *inputs, void *const *outputs, bundle_error *error) {
    const char *names[MODEL_INPUT_COUNT + MODEL_OUTPUT_COUNT];
    void *values[MODEL_INPUT_COUNT + MODEL_OUTPUT_COUNT];
    size_t read = 0;
    for (int i = 0; i < MODEL_INPUT_COUNT; ++i) {
        if (!self->is_read[i]) continue;
        names[read] = INPUTS[i].name;
        if (wrap(self, &INPUTS[i], inputs[i], &values[read++], error)) return FAILED;
    }
    for (int i = 0; i < MODEL_OUTPUT_COUNT; ++i) {
        names[read + i] = OUTPUTS[i].name;
        if (wrap(self, &OUTPUTS[i], outputs[i], &values[read + i], error)) return FAILED;
    }
    CHECK(FAILED, API(void *, RUN, void *, void *, const char **, void **, size_t, const char **, size_t, void **)(
                      self->session, NULL, names, values, read, names + read, MODEL_OUTPUT_COUNT, values + read));
    for (size_t i = 0; i < read + MODEL_OUTPUT_COUNT; ++i) API(void, RELEASE_VALUE, void *)(values[i]);
    return 0;
}

static void close_bundle(bundle *self) { API(void, RELEASE_SESSION, void *)(self->session); }

static const char *device_name(const bundle *self) {
    static char name[200];
#ifdef __x86_64__
    const char *kind = "emulated HTP";
#else
    const char *kind = "HTP";
#endif
    snprintf(name, sizeof name, "%s v%s, ONNX Runtime %s", kind, HTP_ARCH, self->version);
    return name;
}

static void print_details(const bundle *self) { (void)self, puts("burst mode"); }

/* A context binary runs as a whole. */
#define KERNEL_COUNT 0
#define kernel_name(number) ""
#define kernel_seconds(self, number) 0.0f

#include "benchmark.h"
