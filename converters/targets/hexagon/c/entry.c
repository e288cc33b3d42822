int model_run_part(int step, int part, int parts, const void *weights, void *workspace, void *scratch,
                   const void *const inputs[], void *const outputs[]) {
    if (step < 0 || step >= MODEL_STEP_COUNT) return MODEL_NO_SUCH_STEP;
    if (part < 0 || part >= parts) return MODEL_NO_SUCH_PART;
    if (((uintptr_t)weights | (uintptr_t)workspace | (uintptr_t)scratch) % MODEL_ALIGNMENT) return MODEL_MISALIGNED;
#ifdef MODEL_ENTRIES
    if (step == 0 && *(const uint8_t *)inputs[MODEL_INPUT_COUNT - 1] >= MODEL_ENTRIES) return MODEL_NO_SUCH_ENTRY;
#endif
#ifdef MODEL_WEIGHTS_STAMP
    if (step == 0 && ((const uint32_t *)weights)[MODEL_WEIGHTS_BYTES / 4 - 1] != MODEL_WEIGHTS_STAMP)
        return MODEL_OTHER_WEIGHTS;
#endif
    dispatch(step, weights, workspace, scratch, inputs, outputs, (share){part, parts});
    return MODEL_OK;
}

int model_run_step(int step, const void *weights, void *workspace, const void *const inputs[], void *const outputs[]) {
    void *scratch = (void *)((uintptr_t)workspace + (MODEL_WORKSPACE_BYTES - MODEL_SCRATCH_BYTES));
    return model_run_part(step, 0, 1, weights, workspace, scratch, inputs, outputs);
}

int model_run(const void *weights, void *workspace, const void *const inputs[], void *const outputs[]) {
    int status = MODEL_OK;
    for (int step = 0; step < MODEL_STEP_COUNT && status == MODEL_OK; ++step)
        status = model_run_step(step, weights, workspace, inputs, outputs);
    return status;
}

#ifdef MODEL_STATE_BYTES
/* The pointer is volatile so that the loop doesn't become a call of memset, which the code is linked without. */
void model_reset_state(void *workspace) {
    typedef uint64_t __attribute__((may_alias)) word;
    volatile word *words = workspace;
    for (uint32_t i = 0; i != MODEL_STATE_BYTES / sizeof(word); ++i) words[i] = 0;
}
#endif

#ifdef WITHOUT_QFLOAT
#pragma clang attribute pop
#endif
