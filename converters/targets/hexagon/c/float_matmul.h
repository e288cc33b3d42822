/* The float product [rows, depth] by [depth, columns], on the scalar unit. A tile of 4 by 4 sums stays in registers,
 * so both float slots of each packet are used. Every sum adds its terms in order, as a plain loop would. */
#include "vector.h"

#define FLOAT_TILE 4

typedef struct {
    int rows, depth, columns;
} float_matmul_shape;

static __attribute__((noinline, unused)) void float_matmul(const float *restrict a, const float *restrict b,
                                                           float *restrict out, share part, float_matmul_shape s) {
    const range own = range_of_part(s.columns, FLOAT_TILE, part);
    for (int left = own.first; left < own.end; left += FLOAT_TILE) {
        for (int top = 0; top < s.rows; top += FLOAT_TILE) {
            /* A last tile steps back to end with the part, and writes some results again. */
            const int row = minimum_i32(top, s.rows - FLOAT_TILE), column = minimum_i32(left, own.end - FLOAT_TILE);
            const float *across = a + row * s.depth, *down = b + column;
            float sums[FLOAT_TILE][FLOAT_TILE] = {{0}};
            for (int k = 0; k < s.depth; ++k, ++across, down += s.columns)
                UNROLLED for (int y = 0; y < FLOAT_TILE; ++y)
                    UNROLLED for (int x = 0; x < FLOAT_TILE; ++x) sums[y][x] += across[y * s.depth] * down[x];
            UNROLLED for (int y = 0; y < FLOAT_TILE; ++y)
                UNROLLED for (int x = 0; x < FLOAT_TILE; ++x) out[(row + y) * s.columns + column + x] = sums[y][x];
        }
    }
}
