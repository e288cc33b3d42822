/* Runs a bundle on the host, with every buffer allocated at exactly its stated size. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

enum { PARTS = 7 };

static void *filled(void *buffer, size_t bytes) {
    if (fread(buffer, 1, bytes, stdin) != bytes) abort();
    return buffer;
}

int main(void) {
    const size_t input_bytes[] = {MODEL_INPUT_BYTES}, output_bytes[] = {MODEL_OUTPUT_BYTES};
    void *weights = filled(aligned_alloc(MODEL_ALIGNMENT, MODEL_WEIGHTS_BYTES), MODEL_WEIGHTS_BYTES);
    char *workspace = aligned_alloc(MODEL_ALIGNMENT, MODEL_WORKSPACE_BYTES);
    const void *inputs[MODEL_INPUT_COUNT];
    void *outputs[MODEL_OUTPUT_COUNT];
    for (int i = 0; i < MODEL_INPUT_COUNT; ++i) inputs[i] = filled(malloc(input_bytes[i]), input_bytes[i]);
    for (int i = 0; i < MODEL_OUTPUT_COUNT; ++i) outputs[i] = malloc(output_bytes[i]);
    if (model_run(weights, workspace + 1, inputs, outputs) != MODEL_MISALIGNED) abort();
    if (model_run_step(MODEL_STEP_COUNT, weights, workspace, inputs, outputs) != MODEL_NO_SUCH_STEP) abort();
    if (model_run_part(0, PARTS, PARTS, weights, workspace, workspace, inputs, outputs) != MODEL_NO_SUCH_PART) abort();
    int status = model_run(weights, workspace, inputs, outputs);
    for (int i = 0; i < MODEL_OUTPUT_COUNT; ++i) fwrite(outputs[i], 1, output_bytes[i], stdout);

    /* Again in parts, of a number that the kernels were not planned for, and in no order. */
    void *again[MODEL_OUTPUT_COUNT], *scratch = aligned_alloc(MODEL_ALIGNMENT, MODEL_SCRATCH_BYTES);
    for (int i = 0; i < MODEL_OUTPUT_COUNT; ++i) again[i] = malloc(output_bytes[i]);
    for (int i = 0; i != MODEL_WORKSPACE_BYTES; ++i) workspace[i] = 0x5A;
    for (int step = 0; step < MODEL_STEP_COUNT; ++step)
        for (int turn = 0; turn < PARTS; ++turn)
            status |= model_run_part(step, turn * 3 % PARTS, PARTS, weights, workspace, scratch, inputs, again);
    for (int i = 0; i < MODEL_OUTPUT_COUNT; ++i)
        if (memcmp(outputs[i], again[i], output_bytes[i])) abort();
    return status;
}
