#include "sized.h"

int model_run_sized(const void *weights, void *workspace, const int32_t sizes[], const void *const inputs[],
                    void *const outputs[], int32_t output_sizes[]) {
    if (first_bad_size(sizes) >= 0) return MODEL_BAD_SIZE;
    sized_run run;
    char *staging = (char *)workspace + (MODEL_WORKSPACE_BYTES - MODEL_SCRATCH_BYTES - STAGING_BYTES);
    prepare_run(&run, staging, sizes, inputs, outputs);
    const int status = model_run(weights, workspace, run.inputs, run.outputs);
    if (status != MODEL_OK) return status;
    const int failed = first_failed_check(&run);
    if (failed >= 0) return failed < MEASURED_COUNT ? MODEL_OVERFLOW : MODEL_BAD_SIZE;
    finish_run(&run, output_sizes);
    return MODEL_OK;
}
