/* Compiling the kernels, and the cache. A cache file is a hash of a driver's binary, then that binary. */
#include <unistd.h>

#include "state.h"

static uint64_t hashed(uint64_t hash, const void *data, size_t bytes) { /* FNV-1a */
    for (size_t i = 0; i < bytes; ++i) hash = (hash ^ ((const unsigned char *)data)[i]) * 0x100000001B3u;
    return hash;
}
#define HASH_START 0xCBF29CE484222325u

/* It changes with the kernels, the device and the driver, so a system update never loads a stale binary. */
static void name_cache_file(model *self, const model_config *config, char name[32]) {
    static const uint32_t facts[] = {CL_DEVICE_NAME, CL_DEVICE_VERSION, CL_DRIVER_VERSION};
    uint64_t hash =
        hashed(hashed(HASH_START, config->kernels, config->kernels_bytes), BUILD_OPTIONS, sizeof BUILD_OPTIONS);
    for (int i = 0; i < 3; ++i) {
        char fact[512] = "";
        self->cl.GetDeviceInfo(self->device, facts[i], sizeof fact, fact, NULL);
        hash = hashed(hash, fact, sizeof fact);
    }
    snprintf(name, 32, "kernels-%016llx.bin", (unsigned long long)hash);
}

static int load_cached(model *self, const char *folder, const char *name) {
    size_t bytes = 0;
    uint64_t hash = 0;
    char *file = read_file(folder, name, &bytes);
    if (file && bytes > sizeof hash) {
        const unsigned char *binary = (unsigned char *)file + sizeof hash;
        int32_t status;
        bytes -= sizeof hash;
        memcpy(&hash, file, sizeof hash);
        if (hash == hashed(HASH_START, binary, bytes))
            self->program =
                self->cl.CreateProgramWithBinary(self->context, 1, &self->device, &bytes, &binary, NULL, &status);
        if (self->program && self->cl.BuildProgram(self->program, 1, &self->device, BUILD_OPTIONS, NULL, NULL)) {
            self->cl.ReleaseProgram(self->program);
            self->program = NULL;
        }
    }
    free(file);
    return self->program != NULL;
}

/* A cache that can't be written only costs time, so nothing here is an error. */
static void save_cached(model *self, const char *folder, const char *name) {
    char path[4096], partial[4160];
    size_t bytes = 0;
    if (snprintf(path, sizeof path, "%s/%s", folder, name) >= (int)sizeof path) return;
    snprintf(partial, sizeof partial, "%s.%ld.%p", path, (long)getpid(), (void *)self);
    self->cl.GetProgramInfo(self->program, CL_PROGRAM_BINARY_SIZES, sizeof bytes, &bytes, NULL);
    unsigned char *binary = bytes ? malloc(bytes) : NULL;
    if (binary && !self->cl.GetProgramInfo(self->program, CL_PROGRAM_BINARIES, sizeof binary, &binary, NULL)) {
        const uint64_t hash = hashed(HASH_START, binary, bytes);
        FILE *file = fopen(partial, "wb");
        const int is_whole = file && fwrite(&hash, sizeof hash, 1, file) && fwrite(binary, bytes, 1, file);
        if (file && (fclose(file) || !is_whole || rename(partial, path))) remove(partial);
    }
    free(binary);
}

static int build_failed(model *self, int32_t status, model_error *error) {
    size_t bytes = 0;
    self->cl.GetProgramBuildInfo(self->program, self->device, CL_PROGRAM_BUILD_LOG, 0, NULL, &bytes);
    char *log = calloc(bytes + 1, 1);
    if (log) self->cl.GetProgramBuildInfo(self->program, self->device, CL_PROGRAM_BUILD_LOG, bytes, log, NULL);
    fail(error, MODEL_BUILD_FAILED, status, "kernels.cl does not compile: %.900s", log ? log : "");
    free(log);
    return MODEL_BUILD_FAILED;
}

static int build_program(model *self, const model_config *config, model_error *error) {
    char name[32];
    int32_t status;
    const char *source = config->kernels;
    name_cache_file(self, config, name);
    if (config->cache_folder && (self->was_cached = load_cached(self, config->cache_folder, name))) return MODEL_OK;
    self->program = self->cl.CreateProgramWithSource(self->context, 1, &source, &config->kernels_bytes, &status);
    if (!self->program) return opencl_failed(error, status, "load", "kernels.cl");
    status = self->cl.BuildProgram(self->program, 1, &self->device, BUILD_OPTIONS, NULL, NULL);
    if (status) return build_failed(self, status, error);
    if (config->cache_folder) save_cached(self, config->cache_folder, name);
    return MODEL_OK;
}
