/* Multiplies rows by a float matrix with one row per output, on the scalar unit. Four sums keep both float slots busy.
 */
#include "vector.h"

typedef struct {
    int rows, depth, outputs;
} float_projection_shape;

static __attribute__((noinline, unused)) void float_projection(const float *in, const int32_t *used, const float *weights,
                                                               float *restrict out, share part, float_projection_shape s) {
    const range own = range_of_part(s.outputs, 4, part);
    for (int first = own.first; first < own.end; first += 4) {
        const float *across[4];
        UNROLLED for (int i = 0; i < 4; ++i) across[i] = weights + minimum_i32(first + i, own.end - 1) * s.depth;
        for (int row = 0; row < minimum_i32(*used, s.rows); ++row) {
            float sums[4] = {0};
            for (int k = 0; k < s.depth; ++k)
                UNROLLED for (int i = 0; i < 4; ++i) sums[i] += in[row * s.depth + k] * across[i][k];
            UNROLLED for (int i = 0; i < 4; ++i)
                if (first + i < own.end) out[row * s.outputs + first + i] = sums[i];
        }
    }
}
