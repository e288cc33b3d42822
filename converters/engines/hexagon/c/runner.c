/* Runs the model under qemu-hexagon, with no C library.
 *
 * Standard input: weights.bin, then each input. Standard output: each output, then the packets of each step
 * as 32-bit numbers. Every buffer ends at a page that may not be touched, so a stray access is a crash.
 *
 * A model with state or several entry points takes inputs until there are none. If it has no inputs, any byte asks for
 * a run.
 *
 * With any argument, each step runs in four parts, and its packets are those of the longest. The last part goes first,
 * so that one which writes into the next one's range spoils the result.
 */
#include "model.h"
#include "system.h"

/* A bundle from before model_run_part may be built again for an older core. It runs each step whole. */
#ifndef MODEL_SCRATCH_BYTES
#define MODEL_SCRATCH_BYTES 0
#define model_run_part(step, part, parts, weights, workspace, scratch, inputs, outputs) \
    (part ? 0 : model_run_step(step, weights, workspace, inputs, outputs))
#endif

enum { PAGE = 1 << 16, FILLER = 0xA5, PARTS = 4 };

static uint8_t *guarded(uint32_t bytes) {
    const uint32_t usable = (bytes + PAGE - 1) / PAGE * PAGE;
    const uint32_t start = (uint32_t)system_call(SYS_MMAP, 0, (long)(usable + 2 * PAGE), 0, MAP_PRIVATE_ANONYMOUS, -1);
    if (start >= (uint32_t)-4096) leave(EXIT_NO_MEMORY);
    if (usable && system_call(SYS_MPROTECT, (long)(start + PAGE), (long)usable, PROT_READ_WRITE, 0, 0)) leave(EXIT_NO_MEMORY);
    return (uint8_t *)(start + PAGE + usable - bytes);
}

static uint8_t *read_buffer(uint32_t bytes) {
    uint8_t *buffer = guarded(bytes);
    transfer(SYS_READ, 0, buffer, bytes, EXIT_SHORT_INPUT);
    return buffer;
}

/* A caller's memory is not zeroed, so neither is this. */
static void *dirty_buffer(uint32_t bytes) {
    volatile uint64_t *buffer = (volatile uint64_t *)guarded(bytes);
    for (uint32_t i = 0; i != bytes / 8; ++i) buffer[i] = FILLER * 0x0101010101010101u;
    return (void *)buffer;
}

/* Reads the inputs of the next run, and returns 0 if there is none. */
static int reads_inputs(const void *const inputs[], const uint32_t bytes[], int is_first) {
    uint8_t first = 0;
#if defined MODEL_STATE_BYTES || defined MODEL_ENTRIES || defined MODEL_CONTEXT_LENGTH
    uint32_t pending = 1;
    if (system_call(SYS_READ, 0, (long)&first, 1, 0, 0) != 1) {
        if (is_first) leave(EXIT_SHORT_INPUT);
        return 0;
    }
#else
    uint32_t pending = 0;
    if (!is_first) return 0;
#endif
    for (int i = 0; i < MODEL_INPUT_COUNT; ++i) {
        if (!bytes[i]) continue;
        if (pending) *(uint8_t *)inputs[i] = first;
        transfer(SYS_READ, 0, (const uint8_t *)inputs[i] + pending, bytes[i] - pending, EXIT_SHORT_INPUT);
        pending = 0;
    }
    return 1;
}

static void run_steps(int parts, const void *weights, void *workspace, void *const scratch[], const void *const inputs[],
                      void *const outputs[], uint32_t counts[]) {
    for (int step = 0; step < MODEL_STEP_COUNT; ++step) {
        for (int part = parts - 1; part >= 0; --part) {
            const uint32_t before = packets();
            const int status = parts == 1 ? model_run_step(step, weights, workspace, inputs, outputs)
                                          : model_run_part(step, part, parts, weights, workspace, scratch[part], inputs, outputs);
            const uint32_t taken = packets() - before;
            if (status) leave(EXIT_MODEL_FAILED);
            if (part == parts - 1 || taken > counts[step]) counts[step] = taken;
        }
    }
}

__attribute__((used)) static void run(int argument_count) {
    /* Each array has a spare last element, since a model may have no inputs. */
    const uint32_t input_bytes[] = {MODEL_INPUT_BYTES 0}, output_bytes[] = {MODEL_OUTPUT_BYTES 0};
    const void *inputs[MODEL_INPUT_COUNT + 1];
    void *outputs[MODEL_OUTPUT_COUNT + 1];
    const void *weights = read_buffer(MODEL_WEIGHTS_BYTES);
    for (int i = 0; i < MODEL_INPUT_COUNT; ++i) inputs[i] = guarded(input_bytes[i]);
    for (int i = 0; i < MODEL_OUTPUT_COUNT; ++i) outputs[i] = guarded(output_bytes[i]);

    const int parts = argument_count > 1 ? PARTS : 1;
    void *workspace = dirty_buffer(MODEL_WORKSPACE_BYTES), *scratch[PARTS];
    for (int part = 0; part < parts; ++part) scratch[part] = dirty_buffer(MODEL_SCRATCH_BYTES);

    uint32_t *counts = (uint32_t *)guarded(4 * MODEL_STEP_COUNT);
#ifdef MODEL_STATE_BYTES
    model_reset_state(workspace);
#endif
    for (int is_first = 1; reads_inputs(inputs, input_bytes, is_first); is_first = 0) {
        run_steps(parts, weights, workspace, scratch, inputs, outputs, counts);
        for (int i = 0; i < MODEL_OUTPUT_COUNT; ++i) transfer(SYS_WRITE, 1, outputs[i], output_bytes[i], EXIT_SHORT_OUTPUT);
        transfer(SYS_WRITE, 1, counts, 4 * MODEL_STEP_COUNT, EXIT_SHORT_OUTPUT);
    }
    leave(0);
}
