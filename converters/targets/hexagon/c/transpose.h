/* Transposes [rows][columns] to [columns][rows], in square tiles whose rows are one vector. */
#include "vector.h"

typedef struct {
    int rows, columns;
    int item;                /* In bytes, a power of two. */
    int in_pitch, out_pitch; /* From one row to the next, in bytes. */
} transpose_shape;

#define TRANSPOSE_SCRATCH_VECTORS 256

#if USE_HVX
/* Interleaves the first half of the vectors with the second. log2(count) such passes transpose them. */
INLINE void riffle(vector *restrict to, const vector *restrict from, int count, int item) {
#pragma clang loop unroll_count(4)
    for (int i = 0; i < count / 2; ++i) {
        const vector_pair mixed = HVX(vshuffvdd)(from[i + count / 2], from[i], -item);
        to[2 * i] = HVX(lo)(mixed), to[2 * i + 1] = HVX(hi)(mixed);
    }
}

/* A tile with few rows needs fewer passes, and each vector then holds several columns. */
INLINE void transpose_tile(const int8_t *restrict in, int8_t *restrict out, vector *scratch, int rows, int columns, transpose_shape s) {
    vector *tile = scratch, *other = scratch + TRANSPOSE_SCRATCH_VECTORS / 2;
    int count = 8;
    while (count < rows) count *= 2;
    for (int row = 0; row < rows; ++row, in += s.in_pitch) tile[row] = load_within(in, in + columns * s.item);
    for (int pass = 1; pass < count; pass *= 2) {
        vector *const done = other;
        riffle(done, tile, count, s.item);
        other = tile, tile = done;
    }
    const int8_t *column = (const int8_t *)tile;
    if (rows * s.item == VECTOR_BYTES) for (int i = 0; i < columns; ++i) store(out + i * s.out_pitch, tile[i]);
    else for (int i = 0; i < columns; ++i) store_first(out + i * s.out_pitch, load(column + i * count * s.item), rows * s.item);
}
#endif

static __attribute__((noinline, unused)) void transpose(const void *source, void *result, uint8_t *scratch, share part, transpose_shape s) {
    const int side = VECTOR_BYTES >> __builtin_ctz((unsigned)s.item), by_rows = s.rows > s.columns;
    const range own = range_of_part(by_rows ? s.rows : s.columns, side, part);
    const range rows = by_rows ? own : (range){0, s.rows}, columns = by_rows ? (range){0, s.columns} : own;
    for (int top = rows.first; top < rows.end; top += side) {
        for (int left = columns.first; left < columns.end; left += side) {
            const int8_t *in = (const int8_t *)source + top * s.in_pitch + left * s.item;
            int8_t *out = (int8_t *)result + left * s.out_pitch + top * s.item;
            const int height = minimum_i32(side, rows.end - top), width = minimum_i32(side, columns.end - left);
#if USE_HVX
            transpose_tile(in, out, (vector *)scratch, height, width, s);
#else
            (void)scratch;
            for (int x = 0; x < width; ++x)
                for (int y = 0; y < height; ++y)
                    for (int byte = 0; byte < s.item; ++byte) out[x * s.out_pitch + y * s.item + byte] = in[y * s.in_pitch + x * s.item + byte];
#endif
        }
    }
}
