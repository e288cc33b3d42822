/* The includer defines MODEL_RECORD; NAMED, which gives the names of its functions; and CODE, those of its codes. */
#include "sized.h"

int NAMED(run_sized)(MODEL_RECORD *self, const int32_t sizes[], const void *const inputs[], void *const outputs[],
                     int32_t output_sizes[], ERROR_RECORD *error) {
    if (!self || !outputs || (!sizes && MODEL_SIZE_COUNT > 0) || (!inputs && MODEL_OWN_INPUT_COUNT > 0))
        return fail(error, CODE(BAD_ARGUMENT), 0, "%s was given a null pointer", __func__);
    const int bad = first_bad_size(sizes);
    if (bad >= 0)
        return fail(error, CODE(BAD_SIZE), 0, "size %d is %d, and must be from %d to %d", bad, (int)sizes[bad],
                    (int)SIZE_RANGES[bad].least, (int)SIZE_RANGES[bad].most);
    sized_run run;
    prepare_run(&run, self->staging, sizes, inputs, outputs);
    const int code = NAMED(run)(self, run.inputs, run.outputs, error);
    if (code) return code;
    const int failed = first_failed_check(&run);
    if (failed >= MEASURED_COUNT)
        return fail(error, CODE(BAD_SIZE), 0, "the sizes break check %d, which model.h lists", failed);
    if (failed >= 0)
        return fail(error, CODE(OVERFLOW), 0, "check %d, which model.h lists, needs a size of %d, and its bound is %d",
                    failed, (int)run.checks[failed], (int)CHECK_LIMITS[failed]);
    finish_run(&run, output_sizes);
    return CODE(OK);
}
