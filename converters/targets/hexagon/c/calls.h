/* The protocol between host.c and skeleton.c. The constants come from remote.h in qualcomm/fastrpc. */
#include <stddef.h>
#include <stdint.h>

#include "entries.h"

typedef union {
    struct {
        void *data;
        size_t bytes;
    } buffer;
    uint64_t handle;
} rpc_argument;

/* A call's arguments are the input buffers, the output buffers, the input handles and the output handles. */
#define RPC_CALL(method, buffers_in, buffers_out, handles_in, handles_out) \
    ((uint32_t)(method) << 24 | (buffers_in) << 16 | (buffers_out) << 8 | (handles_in) << 4 | (handles_out))

enum {
    CALL_OPEN = RPC_CALL(0, 2, 0, 0, 1), /* FastRPC itself makes the open and close calls. */
    CALL_CLOSE = RPC_CALL(1, 0, 0, 1, 0),
    CALL_LOAD = RPC_CALL(2, 3, 1, 0, 0), /* In: a load_request, the weights, the workspace. Out: a load_answer. */
    CALL_RUN = RPC_CALL(3, 1, 1, 0, 0),  /* In: a run_request, then the inputs. Out: each step's ticks, then the outputs. */
    /* Where memory can't stay mapped, each run also passes the weights in, and the workspace out. */
    CALL_RUN_UNMAPPED = RPC_CALL(4, 2, 2, 0, 0)
};

#define MOST_THREADS 8
#define TICKS_A_SECOND 19200000

typedef struct {
    uint64_t fingerprint;
    uint32_t threads, unused;
} load_request;

enum { LOADED, OTHER_MODEL, MISALIGNED, NO_THREADS };
typedef struct {
    uint32_t outcome, threads, has_power;
} load_answer;

static const size_t INPUT_BYTES[] = {MODEL_INPUT_BYTES 0}, OUTPUT_BYTES[] = {MODEL_OUTPUT_BYTES 0};

typedef struct {
    uint32_t entry, keeps_state;
} run_request;

enum { WEIGHTS_BLOCK, WORKSPACE_BLOCK, INPUTS_BLOCK, OUTPUTS_BLOCK, BLOCK_COUNT };

static size_t aligned_size(size_t bytes) { return (bytes + MODEL_ALIGNMENT - 1) / MODEL_ALIGNMENT * MODEL_ALIGNMENT; }

static int tensor_count(int block) { return block == INPUTS_BLOCK ? MODEL_INPUT_COUNT : MODEL_OUTPUT_COUNT; }

static size_t header_bytes(int block) {
    return aligned_size(block == INPUTS_BLOCK ? sizeof(run_request) : (MODEL_STEP_COUNT + 1) * sizeof(uint32_t));
}

/* Returns a tensor's offset in the block of inputs or of outputs, or for the number after the last, the block's end.
 * The smallest come first, so that a call needn't pass a large tensor that its entry point doesn't use. */
static size_t offset_of(int block, int number) {
    const size_t *bytes = block == INPUTS_BLOCK ? INPUT_BYTES : OUTPUT_BYTES;
    size_t offset = header_bytes(block);
    for (int i = 0; i < tensor_count(block); ++i)
        if (number == tensor_count(block) || bytes[i] < bytes[number] || (bytes[i] == bytes[number] && i < number))
            offset += aligned_size(bytes[i]);
    return offset;
}

/* Returns how much of the block of inputs or of outputs a call passes, and so how much FastRPC keeps coherent. */
static size_t bytes_passed(int block, int entry) {
    const size_t *used = block == INPUTS_BLOCK ? BYTES_READ[entry] : BYTES_WRITTEN[entry];
    size_t end = header_bytes(block);
    for (int i = 0; i < tensor_count(block); ++i)
        if (used[i] && offset_of(block, i) + used[i] > end) end = offset_of(block, i) + used[i];
    return aligned_size(end);
}

/* No block is empty, since FastRPC would pass no address for it. Each thread's scratch follows the workspace. */
static size_t bytes_of_block(int block) {
    const size_t bytes[] = {MODEL_WEIGHTS_BYTES, (size_t)MODEL_WORKSPACE_BYTES + MOST_THREADS * (size_t)MODEL_SCRATCH_BYTES,
                            offset_of(INPUTS_BLOCK, MODEL_INPUT_COUNT), offset_of(OUTPUTS_BLOCK, MODEL_OUTPUT_COUNT)};
    return bytes[block] ? bytes[block] : MODEL_ALIGNMENT;
}
