/* The protocol between host.c and skeleton.c. The constants come from remote.h in qualcomm/fastrpc. */
#include <stddef.h>
#include <stdint.h>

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
    CALL_RUN = RPC_CALL(3, 1, 1, 0, 0),  /* In: the inputs. Out: the outputs, then the ticks of each step. */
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

/* Returns a tensor's offset in the block of inputs or of outputs. */
static size_t offset_of(const size_t bytes[], int number) {
    size_t offset = 0;
    for (int i = 0; i < number; ++i) offset += (bytes[i] + MODEL_ALIGNMENT - 1) / MODEL_ALIGNMENT * MODEL_ALIGNMENT;
    return offset;
}

enum { WEIGHTS_BLOCK, WORKSPACE_BLOCK, INPUTS_BLOCK, OUTPUTS_BLOCK, BLOCK_COUNT };

/* No block is empty, since FastRPC would pass no address for it. Each thread's scratch follows the workspace. */
static size_t bytes_of_block(int block) {
    const size_t bytes[] = {MODEL_WEIGHTS_BYTES, (size_t)MODEL_WORKSPACE_BYTES + MOST_THREADS * (size_t)MODEL_SCRATCH_BYTES,
                            offset_of(INPUT_BYTES, MODEL_INPUT_COUNT),
                            offset_of(OUTPUT_BYTES, MODEL_OUTPUT_COUNT) + MODEL_STEP_COUNT * sizeof(uint32_t)};
    return bytes[block] ? bytes[block] : MODEL_ALIGNMENT;
}

static uint32_t *ticks_in(void *outputs) {
    return (uint32_t *)((char *)outputs + offset_of(OUTPUT_BYTES, MODEL_OUTPUT_COUNT));
}
