/* Transposes [rows][columns] to [columns][rows], in square tiles whose rows are one vector. */
#include "shuffles.h"

typedef struct {
    int rows, columns;
    int item;                /* In bytes, a power of two. */
    int in_pitch, out_pitch; /* From one row to the next, in bytes. */
    int in_registers;
} transpose_shape;

#define TRANSPOSE_SCRATCH_VECTORS 256
#define TRANSPOSE_REGISTERS 16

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

/* A tile is a square of large items, or all of a few rows or columns that have no gaps between them. The last tiles step
 * back, and write some items again. */
INLINE void transpose_in_registers(const int8_t *restrict in, int8_t *restrict out, share part, transpose_shape s) {
    const int side = VECTOR_BYTES / s.item, height = minimum_i32(side, s.rows), width = minimum_i32(side, s.columns);
    const int count = minimum_i32(height, width), by_rows = s.rows > s.columns;
    const range own = range_of_part(by_rows ? s.rows : s.columns, side, part);
    const range rows = by_rows ? own : (range){0, s.rows}, columns = by_rows ? (range){0, s.columns} : own;
    ROLLED for (int row = rows.first; row < rows.end; row += height) ROLLED for (int column = columns.first; column < columns.end; column += width) {
        const int top = minimum_i32(row, rows.end - height), left = minimum_i32(column, columns.end - width);
        vector tile[TRANSPOSE_REGISTERS], next[TRANSPOSE_REGISTERS];
#define FOR_THE_TILE FOR_EACH_OF(i, count, TRANSPOSE_REGISTERS)
        FOR_THE_TILE tile[i] = load(in + top * s.in_pitch + left * s.item + i * (width < side ? VECTOR_BYTES : s.in_pitch));
        FOR_EACH_OF(pass, __builtin_ctz((unsigned)count), 4) {
            FOR_THE_TILE next[i] = width < side ? dealt(tile[2 * i % count], tile[2 * i % count + 1], s.item, 2 * i / count)
                                                : mixed(tile[i / 2], tile[i / 2 + count / 2], s.item, i % 2);
            FOR_THE_TILE tile[i] = next[i];
        }
        FOR_THE_TILE store(out + left * s.out_pitch + top * s.item + i * (height < side ? VECTOR_BYTES : s.out_pitch), tile[i]);
    }
}
#endif

static __attribute__((noinline, unused)) void transpose_by_tiles(const void *source, void *result, uint8_t *scratch, share part, transpose_shape s) {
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

INLINE void transpose(const void *in, void *out, uint8_t *scratch, share part, transpose_shape s) {
#if USE_HVX
    if (s.in_registers) transpose_in_registers(in, out, part, s);
    else
#endif
        transpose_by_tiles(in, out, scratch, part, s);
}
