/* Transposes [rows][columns] to [columns][rows], in square tiles whose rows are one vector. */
#include "shuffles.h"

typedef struct {
    int rows, columns;
    int item;                /* In bytes, a power of two. */
    int in_pitch, out_pitch; /* From one row to the next, in bytes. */
    int narrow;              /* Nonzero if transpose_narrow applies. */
} transpose_shape;

#define TRANSPOSE_SCRATCH_VECTORS 256
#define TRANSPOSE_LARGE_ITEM 16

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

INLINE void copy_run(void *restrict to, const void *restrict from, int bytes) {
    const int whole = bytes & -VECTOR_BYTES;
    BY_TWO for (int at = 0; at < whole; at += VECTOR_BYTES) store((int8_t *)to + at, load((const int8_t *)from + at));
    if (whole < bytes) store_first((int8_t *)to + whole, load_first((const int8_t *)from + whole, bytes - whole), bytes - whole);
}

/* For few columns that fill the input's rows, or few rows that fill the output's. Their number is a power of two. */
static __attribute__((noinline, unused)) void transpose_narrow(const int8_t *in, int8_t *out, vector *scratch, share part, transpose_shape s) {
    const int has_few_columns = s.columns < s.rows, few = minimum_i32(s.rows, s.columns), half = TRANSPOSE_SCRATCH_VECTORS / 2;
    const int block = half * VECTOR_BYTES >> __builtin_ctz((unsigned)few);
    const range own = range_of_part(maximum_i32(s.rows, s.columns) * s.item, VECTOR_BYTES, part);
    ROLLED for (int at = own.first; at < own.end; at += block) {
        const int bytes = minimum_i32(block, own.end - at), each = (bytes + VECTOR_BYTES - 1) / VECTOR_BYTES;
        if (has_few_columns) {
            copy_run(scratch, in + at * few, bytes * few);
            const vector *columns = to_columns(scratch, scratch + half, each * few, few, s.item);
            ROLLED for (int i = 0; i < few; ++i) copy_run(out + i * s.out_pitch + at, columns + i * each, bytes);
        } else {
            ROLLED for (int i = 0; i < few; ++i) copy_run(scratch + i * each, in + i * s.in_pitch + at, bytes);
            copy_run(out + at * few, to_rows(scratch, scratch + half, each * few, few, s.item), bytes * few);
        }
    }
}

/* For large items, of which a tile fits the registers. The last tiles step back, and write some items again. */
INLINE void transpose_in_registers(const int8_t *restrict in, int8_t *restrict out, share part, transpose_shape s) {
    const int side = VECTOR_BYTES / s.item;
    const range own = range_of_part(s.rows, side, part);
    ROLLED for (int row = own.first; row < own.end; row += side) ROLLED for (int column = 0; column < s.columns; column += side) {
        const int top = minimum_i32(row, own.end - side), left = minimum_i32(column, s.columns - side);
        vector tile[8], next[8];
        FOR_EACH_OF(i, side, 8) tile[i] = load(in + (top + i) * s.in_pitch + left * s.item);
        FOR_EACH_OF(pass, __builtin_ctz((unsigned)side), 3) {
            FOR_EACH_OF(i, side, 8) next[i] = mixed(tile[i / 2], tile[i / 2 + side / 2], s.item, i % 2);
            FOR_EACH_OF(i, side, 8) tile[i] = next[i];
        }
        FOR_EACH_OF(i, side, 8) store(out + (left + i) * s.out_pitch + top * s.item, tile[i]);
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
    if (s.narrow) transpose_narrow(in, out, (vector *)scratch, part, s);
    else if (s.item >= TRANSPOSE_LARGE_ITEM) transpose_in_registers(in, out, part, s);
    else
#endif
        transpose_by_tiles(in, out, scratch, part, s);
}
