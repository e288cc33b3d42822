/* Runs single parts of the model's steps under qemu-hexagon, on memory that it shares with the host build.
 *
 * Standard input, in 32-bit numbers: the descriptors of weights.bin and of the shared file, that file's length, and the
 * offset in it of each input and each output. The workspace is at its start. Then any number of requests, each with a
 * step, a part and the number of parts. Each is answered on standard output with the packets that it took.
 */
#include "model.h"
#include "system.h"

static uint32_t next_number(void) {
    uint32_t number;
    transfer(SYS_READ, 0, &number, sizeof number, EXIT_SHORT_INPUT);
    return number;
}

static uint8_t *mapped(uint32_t file, uint32_t bytes, int protection) {
    const uint32_t start = bytes ? (uint32_t)system_call(SYS_MMAP, 0, (long)bytes, protection, MAP_SHARED, (long)file) : 0;
    if (start >= (uint32_t)-4096) leave(EXIT_NO_MEMORY);
    return (uint8_t *)start;
}

__attribute__((used)) static void run(void) {
    const uint8_t *weights = mapped(next_number(), MODEL_WEIGHTS_BYTES, PROT_READ);
    const uint32_t shared_file = next_number();
    uint8_t *shared = mapped(shared_file, next_number(), PROT_READ_WRITE);
    uint8_t *scratch = shared + (MODEL_WORKSPACE_BYTES - MODEL_SCRATCH_BYTES);
    const void *inputs[MODEL_INPUT_COUNT + 1];
    void *outputs[MODEL_OUTPUT_COUNT + 1];
    for (int i = 0; i < MODEL_INPUT_COUNT; ++i) inputs[i] = shared + next_number();
    for (int i = 0; i < MODEL_OUTPUT_COUNT; ++i) outputs[i] = shared + next_number();
    for (;;) {
        const int step = (int)next_number(), part = (int)next_number(), parts = (int)next_number();
        const uint32_t before = packets();
        if (model_run_part(step, part, parts, weights, shared, scratch, inputs, outputs)) leave(EXIT_MODEL_FAILED);
        const uint32_t taken = packets() - before;
        transfer(SYS_WRITE, 1, &taken, sizeof taken, EXIT_SHORT_OUTPUT);
    }
}
