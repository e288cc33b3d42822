/* Calls TVM's function through its packed interface, as the one step of a model, so that our runner counts it. */
#include <stdint.h>

#include "model.h"

typedef struct {
    const void *data;
    int32_t device_type, device_id, rank;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} tensor;

typedef struct {
    int32_t type, padding;
    int64_t value;
} argument;

enum { CPU = 1, TENSOR_POINTER = 7 };

int __tvm_ffi_convolution(void *handle, argument *arguments, int32_t count, argument *result);

int model_run_step(int step, const void *weights, void *workspace, const void *const inputs[], void *const outputs[]) {
    (void)step, (void)weights, (void)workspace;
    int64_t unchecked[4] = {0};
    const void *data[] = {inputs[0], inputs[1], outputs[0]};
    tensor tensors[3];
    argument arguments[3], result = {0, 0, 0};
    for (int i = 0; i < 3; ++i) {
        tensors[i] = (tensor){data[i], CPU, 0, i == 1 ? 4 : 3, 0, i == 2 ? 32 : 8, 1, unchecked, 0, 0};
        arguments[i] = (argument){TENSOR_POINTER, 0, (intptr_t)&tensors[i]};
    }
    return __tvm_ffi_convolution(0, arguments, 3, &result);
}

int model_run_part(int step, int part, int parts, const void *weights, void *workspace, void *scratch,
                   const void *const inputs[], void *const outputs[]) {
    (void)parts, (void)scratch;
    return part ? 0 : model_run_step(step, weights, workspace, inputs, outputs);
}
