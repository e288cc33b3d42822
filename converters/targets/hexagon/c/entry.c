int model_run_step(int step, const void *weights, void *workspace, const void *const inputs[], void *const outputs[]) {
    if (step < 0 || step >= MODEL_STEP_COUNT) return MODEL_NO_SUCH_STEP;
    if ((uintptr_t)weights % MODEL_ALIGNMENT || (uintptr_t)workspace % MODEL_ALIGNMENT) return MODEL_MISALIGNED;
    dispatch(step, weights, workspace, inputs, outputs);
    return MODEL_OK;
}

int model_run(const void *weights, void *workspace, const void *const inputs[], void *const outputs[]) {
    int status = MODEL_OK;
    for (int step = 0; step < MODEL_STEP_COUNT && status == MODEL_OK; ++step)
        status = model_run_step(step, weights, workspace, inputs, outputs);
    return status;
}
