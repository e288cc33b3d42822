#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "crc32.h"
#include "fastrpc_api.h"

#define MODEL_RECORD model_host
#define NAMED(name) model_host_##name
#define CODE(name) MODEL_HOST_##name
#define ERROR_RECORD model_host_error
#define DRIVER_STATUS fastrpc_status
#include "failure.h"

#define PAGE_BYTES 16384 /* The larger of Android's page sizes. */
#define SKELETON "libmodel_skel.so"
#define URI "file:///" SKELETON "?model_skel_handle_invoke&_modver=1.0&_dom=cdsp"

#ifdef MODEL_CONTEXT_LENGTH
#include "context.h"
#endif

struct model_host {
    fastrpc rpc;
    uint64_t handle;
    char *blocks[BLOCK_COUNT];
    int is_open, mapped_blocks;
    int has_state; /* Zero until a run has cleared the state. */
#ifdef MODEL_CONTEXT_LENGTH
    language_context language;
#endif
    load_answer loaded;
    char device_name[32];
#ifdef STAGING_BYTES
    _Alignas(8) char staging[STAGING_BYTES + 1];
#endif
};

/* Prepends a folder to a semicolon-separated path, which FastRPC searches for a skeleton before the system's folders.
 */
static int add_to_search_path(const char *variable, const char *folder) {
    const char *before = getenv(variable) ? getenv(variable) : "";
    const size_t length = strlen(folder), bytes = length + strlen(before) + 2;
    if (!strncmp(before, folder, length) && (before[length] == ';' || !before[length])) return 1;
    char *path = malloc(bytes);
    if (path) snprintf(path, bytes, "%s%s%s", folder, *before ? ";" : "", before);
    const int is_set = path && !setenv(variable, path, 1);
    free(path);
    return is_set;
}

static int open_dsp(model_host *self, const model_host_config *config, model_host_error *error) {
    const char *folder = config->skeleton_folder ? config->skeleton_folder : config->folder;
    if (folder && strchr(folder, ';'))
        return fail(error, MODEL_HOST_BAD_ARGUMENT, 0, "FastRPC can't search a folder with a semicolon in its path");
    /* Once DSP_LIBRARY_PATH exists, FastRPC ignores the other variable, in which QNN and LiteRT put their folders. */
    if (folder && !(add_to_search_path("ADSP_LIBRARY_PATH", folder) &&
                    (!getenv("DSP_LIBRARY_PATH") || add_to_search_path("DSP_LIBRARY_PATH", folder))))
        return fail(error, MODEL_HOST_OUT_OF_MEMORY, 0, "out of host memory");
    const char *missing = load_fastrpc(&self->rpc, config->fastrpc_library);
    if (missing) return fail(error, MODEL_HOST_NO_DEVICE, 0, "FastRPC can't be loaded: %s was not found", missing);

    /* This request fails once the process has a domain, as it does for a second model. Only opening the skeleton is
     * decisive. */
    int unsigned_domain[] = {COMPUTE_DOMAIN, 1};
    const int refusal = self->rpc.remote_session_control(CONTROL_UNSIGNED_DOMAIN, unsigned_domain, sizeof unsigned_domain);

    uint32_t capability[] = {COMPUTE_DOMAIN, CAPABILITY_ARCH, 0}; /* Its lowest byte is 0x73 on a v73. */
    const uint32_t arch = self->rpc.remote_handle_control(CONTROL_CAPABILITY, capability, sizeof capability) ? 0 : capability[2] & 0xFF;
    snprintf(self->device_name, sizeof self->device_name, arch ? "Hexagon v%x" : "Hexagon", arch);
    if (arch && arch < BUILT_FOR_ARCH)
        return fail(error, MODEL_HOST_NO_DEVICE, 0, "the model is built for v%x, and this DSP is older: convert it with arch=v%x",
                    BUILT_FOR_ARCH, arch);

    const int status = self->rpc.remote_handle64_open(URI, &self->handle);
    if (!status) {
        /* While calls keep coming, this keeps the CPU out of the deep sleep from which an answer must wake it. */
        uint32_t latency[] = {KEEP_CPU_AWAKE, LATENCY_MICROSECONDS};
        if (self->rpc.remote_handle64_control) self->rpc.remote_handle64_control(self->handle, CONTROL_LATENCY, latency, sizeof latency);
        return self->is_open = 1, MODEL_HOST_OK;
    }
    return fail(error, MODEL_HOST_NO_DEVICE, status, "the DSP did not load " SKELETON " from %s: FastRPC error %#x%s",
                folder ? folder : "its search path", (unsigned)status, refusal ? ", and it refused an unsigned domain" : "");
}

/* FastRPC maps only whole pages. */
static size_t mapped_bytes(int block) { return (bytes_of_block(block) + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES; }

/* Allocates the shared memory, and maps it for good if the driver and the firmware can. Those of a v66 may not. */
static int map_blocks(model_host *self, model_host_error *error) {
    int can_map = self->rpc.fastrpc_mmap && self->rpc.fastrpc_munmap;
    for (int block = 0; block < BLOCK_COUNT; ++block) {
        const size_t bytes = mapped_bytes(block);
        char *data = self->blocks[block] = bytes > INT32_MAX ? NULL : self->rpc.rpcmem_alloc(SYSTEM_HEAP, CACHED, (int)bytes);
        if (!data) return fail(error, MODEL_HOST_OUT_OF_MEMORY, 0, "could not allocate %zu bytes of shared memory", bytes);
        can_map = can_map && !self->rpc.fastrpc_mmap(COMPUTE_DOMAIN, self->rpc.rpcmem_to_fd(data), data, 0, bytes, MAP_FOR_GOOD);
        self->mapped_blocks += can_map;
    }
    return MODEL_HOST_OK;
}

static int fill_weights(char *weights, const model_host_config *config, model_host_error *error) {
    size_t bytes = config->weights_bytes;
    if (config->weights && bytes == MODEL_WEIGHTS_BYTES) memcpy(weights, config->weights, bytes);
    if (!config->weights && (config->folder || MODEL_WEIGHTS_BYTES > 0)) {
        char path[4096];
        const int has_path = config->folder && snprintf(path, sizeof path, "%s/weights.bin", config->folder) < (int)sizeof path;
        FILE *file = has_path ? fopen(path, "rb") : NULL;
        if (!file) return fail(error, MODEL_HOST_BAD_FILE, 0, "weights.bin can't be read");
        bytes = fread(weights, 1, MODEL_WEIGHTS_BYTES, file);
        while (getc(file) != EOF) ++bytes;
        fclose(file);
    }
    if (bytes != MODEL_WEIGHTS_BYTES)
        return fail(error, MODEL_HOST_BAD_FILE, 0, "weights.bin has %zu bytes, not %zu", bytes, (size_t)MODEL_WEIGHTS_BYTES);
    if (crc32_of(weights, bytes) != MODEL_WEIGHTS_CRC32)
        return fail(error, MODEL_HOST_BAD_FILE, 0, "weights.bin is damaged, or does not belong to this code");
    return MODEL_HOST_OK;
}

static rpc_argument block_argument(const model_host *self, int block) {
    return (rpc_argument){.buffer = {self->blocks[block], bytes_of_block(block)}};
}

static int invoke(model_host *self, uint32_t call, rpc_argument *arguments, model_host_error *error) {
    const int status = self->rpc.remote_handle64_invoke(self->handle, call, arguments);
    if (!status) return MODEL_HOST_OK;
    return fail(error, MODEL_HOST_DSP_ERROR, status, "the call to the DSP failed: FastRPC error %#x", (unsigned)status);
}

static int load_on_dsp(model_host *self, int threads, model_host_error *error) {
    load_request request = {FINGERPRINT, (uint32_t)threads, 0};
    rpc_argument arguments[] = {{.buffer = {&request, sizeof request}},
                                block_argument(self, WEIGHTS_BLOCK),
                                block_argument(self, WORKSPACE_BLOCK),
                                {.buffer = {&self->loaded, sizeof self->loaded}}};
    const int code = invoke(self, CALL_LOAD, arguments, error);
    if (code || self->loaded.outcome == LOADED) return code;
    if (self->loaded.outcome == OTHER_MODEL)
        return fail(error, MODEL_HOST_BAD_FILE, 0, "the " SKELETON " that the DSP found is for another model");
    if (self->loaded.outcome == NO_THREADS) return fail(error, MODEL_HOST_OUT_OF_MEMORY, 0, "the DSP could not start a thread");
    return fail(error, MODEL_HOST_DSP_ERROR, 0, "the DSP mapped the shared memory to an address that is not aligned");
}

int model_host_create(const model_host_config *config, model_host **created, model_host_error *error) {
    if (created) *created = NULL;
    if (!config || !created) return fail(error, MODEL_HOST_BAD_ARGUMENT, 0, "model_host_create was given a null pointer");
    if (config->threads < 0 || config->threads > MOST_THREADS)
        return fail(error, MODEL_HOST_BAD_ARGUMENT, 0, "threads must be from 0 to %d", MOST_THREADS);
    model_host *self = calloc(1, sizeof *self);
    if (!self) return fail(error, MODEL_HOST_OUT_OF_MEMORY, 0, "out of host memory");
    int code = open_dsp(self, config, error);
    if (!code) code = map_blocks(self, error);
    if (!code) code = fill_weights(self->blocks[WEIGHTS_BLOCK], config, error);
    if (!code) code = load_on_dsp(self, config->threads, error);
    if (code)
        model_host_destroy(self);
    else
        *created = self;
    return code;
}

void *model_host_input(model_host *self, int number) {
    const int exists = self && number >= 0 && number < MODEL_INPUT_COUNT;
    return exists ? self->blocks[INPUTS_BLOCK] + offset_of(INPUTS_BLOCK, number) : NULL;
}

void *model_host_output(model_host *self, int number) {
    const int exists = self && number >= 0 && number < MODEL_OUTPUT_COUNT;
    return exists ? self->blocks[OUTPUTS_BLOCK] + offset_of(OUTPUTS_BLOCK, number) : NULL;
}

static void copy_unless_shared(void *to, const void *from, size_t bytes) {
    if (to != from) memmove(to, from, bytes);
}

int model_host_run(model_host *self, const void *const inputs[], void *const outputs[], model_host_error *error) {
    if (!self) return fail(error, MODEL_HOST_BAD_ARGUMENT, 0, "model_host_run was given no model");
    const int entry = selected_entry(inputs);
    if (entry >= ENTRY_COUNT) return fail(error, MODEL_HOST_BAD_ARGUMENT, 0, NO_SUCH_ENTRY);
    const size_t *read = BYTES_READ[entry], *written = BYTES_WRITTEN[entry];
    for (int i = 0; i < MODEL_OUTPUT_COUNT; ++i)
        if (written[i] && !(outputs && outputs[i])) return fail(error, MODEL_HOST_BAD_ARGUMENT, 0, "output %d is null", i);
    for (int i = 0; i < MODEL_INPUT_COUNT; ++i) {
        if (!read[i]) continue;
        if (!inputs || !inputs[i]) return fail(error, MODEL_HOST_BAD_ARGUMENT, 0, "input %d is null", i);
        copy_unless_shared(model_host_input(self, i), inputs[i], read[i]);
    }
    *(run_request *)self->blocks[INPUTS_BLOCK] = (run_request){(uint32_t)entry, (uint32_t)self->has_state};
    rpc_argument arguments[] = {{.buffer = {self->blocks[INPUTS_BLOCK], bytes_passed(INPUTS_BLOCK, entry)}},
                                {.buffer = {self->blocks[OUTPUTS_BLOCK], bytes_passed(OUTPUTS_BLOCK, entry)}}};
    rpc_argument all[] = {arguments[0], block_argument(self, WEIGHTS_BLOCK), arguments[1], block_argument(self, WORKSPACE_BLOCK)};
    const int code = self->mapped_blocks == BLOCK_COUNT ? invoke(self, CALL_RUN, arguments, error) : invoke(self, CALL_RUN_UNMAPPED, all, error);
    for (int i = 0; i < MODEL_OUTPUT_COUNT && !code; ++i)
        if (written[i]) copy_unless_shared(outputs[i], model_host_output(self, i), written[i]);
    self->has_state |= !code;
    return code;
}

/* The DSP clears the state itself, so that the CPU's cache never holds any of the workspace. */
#include "reset.h"

/* Unmaps first, which only works while the domain is open. The DSP's threads touch no mapping between runs. */
void model_host_destroy(model_host *self) {
    if (!self) return;
    for (int block = 0; block < self->mapped_blocks; ++block)
        self->rpc.fastrpc_munmap(COMPUTE_DOMAIN, self->rpc.rpcmem_to_fd(self->blocks[block]), self->blocks[block],
                                 mapped_bytes(block));
    if (self->is_open) self->rpc.remote_handle64_close(self->handle);
    for (int block = 0; block < BLOCK_COUNT; ++block)
        if (self->blocks[block]) self->rpc.rpcmem_free(self->blocks[block]);
#ifdef MODEL_EMBEDDING_WIDTH
    free(self->language.rows);
#endif
    free(self);
}

const char *model_host_device_name(const model_host *self) { return self ? self->device_name : ""; }

int model_host_threads(const model_host *self) { return self ? (int)self->loaded.threads : 0; }

int model_host_has_power(const model_host *self) { return self && self->loaded.has_power; }

const char *model_host_step_name(int step) { return step >= 0 && step < MODEL_STEP_COUNT ? STEP_NAMES[step] : ""; }

float model_host_step_seconds(const model_host *self, int step) {
    if (!self || step < 0 || step >= MODEL_STEP_COUNT) return 0;
    return (float)((const uint32_t *)self->blocks[OUTPUTS_BLOCK])[step] / TICKS_A_SECOND;
}
