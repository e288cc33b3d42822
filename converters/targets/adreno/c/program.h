/* Compiles the kernels and caches them. A cache file holds the hash of one program's binary, followed by that binary.
 */
#include <unistd.h>

#include "state.h"

static uint64_t hashed(uint64_t hash, const void *data, size_t bytes) { /* FNV-1a */
    for (size_t i = 0; i < bytes; ++i) hash = (hash ^ ((const unsigned char *)data)[i]) * 0x100000001B3u;
    return hash;
}
#define HASH_START 0xCBF29CE484222325u

/* Hashes the kernels, the device and the driver, so that a system update never loads a stale binary. */
static uint64_t cache_key(model *self, const model_config *config) {
    static const uint32_t facts[] = {CL_DEVICE_NAME, CL_DEVICE_VERSION, CL_DRIVER_VERSION};
    uint64_t hash = hashed(HASH_START, config->kernels, config->kernels_bytes);
    for (int i = 0; i < 3; ++i) {
        char fact[512] = "";
        self->cl.GetDeviceInfo(self->device, facts[i], sizeof fact, fact, NULL);
        hash = hashed(hash, fact, sizeof fact);
    }
    return hash;
}

static handle load_cached(model *self, const char *folder, const char *name, const char *options) {
    size_t bytes = 0;
    uint64_t hash = 0;
    handle program = NULL;
    char *file = read_file(folder, name, &bytes);
    if (file && bytes > sizeof hash) {
        const unsigned char *binary = (unsigned char *)file + sizeof hash;
        int32_t status;
        bytes -= sizeof hash;
        memcpy(&hash, file, sizeof hash);
        if (hash == hashed(HASH_START, binary, bytes))
            program = self->cl.CreateProgramWithBinary(self->context, 1, &self->device, &bytes, &binary, NULL, &status);
        if (program && self->cl.BuildProgram(program, 1, &self->device, options, NULL, NULL)) {
            self->cl.ReleaseProgram(program);
            program = NULL;
        }
    }
    free(file);
    return program;
}

/* A cache that can't be written only costs time, so nothing here is an error. */
static void save_cached(model *self, handle program, const char *folder, const char *name) {
    char path[4096], partial[4160];
    size_t bytes = 0;
    if (snprintf(path, sizeof path, "%s/%s", folder, name) >= (int)sizeof path) return;
    snprintf(partial, sizeof partial, "%s.%ld.%p", path, (long)getpid(), (void *)self);
    self->cl.GetProgramInfo(program, CL_PROGRAM_BINARY_SIZES, sizeof bytes, &bytes, NULL);
    unsigned char *binary = bytes ? malloc(bytes) : NULL;
    if (binary && !self->cl.GetProgramInfo(program, CL_PROGRAM_BINARIES, sizeof binary, &binary, NULL)) {
        const uint64_t hash = hashed(HASH_START, binary, bytes);
        FILE *file = fopen(partial, "wb");
        const int is_whole = file && fwrite(&hash, sizeof hash, 1, file) && fwrite(binary, bytes, 1, file);
        if (file && (fclose(file) || !is_whole || rename(partial, path))) remove(partial);
    }
    free(binary);
}

static int build_failed(model *self, handle program, int32_t status, model_error *error) {
    size_t bytes = 0;
    self->cl.GetProgramBuildInfo(program, self->device, CL_PROGRAM_BUILD_LOG, 0, NULL, &bytes);
    char *log = calloc(bytes + 1, 1);
    if (log) self->cl.GetProgramBuildInfo(program, self->device, CL_PROGRAM_BUILD_LOG, bytes, log, NULL);
    fail(error, MODEL_BUILD_FAILED, status, "kernels.cl does not compile: %.900s", log ? log : "");
    free(log);
    return MODEL_BUILD_FAILED;
}

static int build_program(model *self, const model_config *config, int number, const char *language, uint64_t key,
                         model_error *error) {
    char options[160], name[32];
    int32_t status;
    const char *source = config->kernels;
    handle *program = &self->programs[number];
    snprintf(options, sizeof options, "%s %s%s", language, PROGRAMS[number], self->has_halves ? " -DHAS_HALVES=1" : "");
    snprintf(name, sizeof name, "kernels-%016llx.bin", (unsigned long long)hashed(key, options, strlen(options)));
    if (*program) self->cl.ReleaseProgram(*program);
    if ((*program = config->cache_folder ? load_cached(self, config->cache_folder, name, options) : NULL)) return MODEL_OK;
    self->was_cached = 0;
    *program = self->cl.CreateProgramWithSource(self->context, 1, &source, &config->kernels_bytes, &status);
    if (!*program) return opencl_failed(error, status, "load", "kernels.cl");
    status = self->cl.BuildProgram(*program, 1, &self->device, options, NULL, NULL);
    if (status) return build_failed(self, *program, status, error);
    if (config->cache_folder) save_cached(self, *program, config->cache_folder, name);
    return MODEL_OK;
}

static int has_extension(model *self, const char *name) {
    size_t bytes = 0;
    self->cl.GetDeviceInfo(self->device, CL_DEVICE_EXTENSIONS, 0, NULL, &bytes);
    char *all = calloc(bytes + 1, 1);
    if (all) self->cl.GetDeviceInfo(self->device, CL_DEVICE_EXTENSIONS, bytes, all, NULL);
    const int found = all && strstr(all, name);
    free(all);
    return found;
}

/* Builds with the first dot product extension that the device lists and its compiler accepts, or else with none. */
static int build_programs(model *self, const model_config *config, model_error *error) {
    static const struct {
        const char *extension, *language;
    } ways[] = {{"cl_khr_integer_dot_product", "-cl-std=CL3.0 -DKHRONOS_DOT_PRODUCT"},
                {"cl_qcom_dot_product8", LANGUAGE_OPTION " -DQUALCOMM_DOT_PRODUCT"},
                {"", LANGUAGE_OPTION}};
    const uint64_t key = cache_key(self, config);
    int code = MODEL_BUILD_FAILED;
    for (int way = 0; way < 3 && code == MODEL_BUILD_FAILED; ++way) {
        const char *extension = self->dot_product = ways[way].extension;
        if (*extension && !(TAKES_DOT_PRODUCTS && has_extension(self, extension))) continue;
        code = MODEL_OK;
        self->was_cached = COUNT_OF(PROGRAMS) > 0;
        for (int i = 0; i < COUNT_OF(PROGRAMS) && !code; ++i)
            code = build_program(self, config, i, ways[way].language, key, error);
    }
    return code;
}
