/* Changes the width and the order of elements, for kernels that are written once. */
#include "portable.h"

#define FOR_EACH_OF(i, count, most) UNROLLED for (int i = 0; i < (most); ++i) if (i < (count))
/* The compiler fills packets only with neighbouring instructions, so each operation is written for four vectors at once. */
#define FOUR(statement) FOR_EACH_OF(i, 4, 4) statement

#if USE_HVX
/* Returns the even items of two vectors, or with `which` 1, the odd ones. An item has `item` bytes. */
INLINE vector dealt(vector a, vector b, int item, int which) { return half_of(HVX(vdealvdd)(b, a, -item), which); }

/* Interleaves the items of two vectors, and returns the first half of that, or with `which` 1, the second. */
INLINE vector mixed(vector a, vector b, int item, int which) { return half_of(HVX(vshuffvdd)(b, a, -item), which); }

/* These take any address, and touch only the first `count` bytes if that is less than a vector. */
INLINE vector load_bytes(const int8_t *from, int count) { return load_before(from, from + count); }
INLINE void store_bytes(int8_t *to, vector x, int count) { store_before(to, x, to + count); }

/* Limits words to a range that `item` bytes hold, and narrows as many vectors as fill one. */
INLINE vector narrowed(const vector words[], int item, int low, int high) {
    return item == 2 ? limited_halves(words, 2, low, high) : limited_bytes(words, 4, low, high);
}

/* Sign-extends items, and returns vector `q` of the words. */
INLINE vector widened(const vector stored[], int item, int q) { return item == 2 ? words_of_i16(stored, q) : words_of_i8(stored, q); }
#else
INLINE vector dealt(vector a, vector b, int item, int which) {
    const vector both[] = {a, b};
    vector result;
    for (int i = 0; i < VECTOR_BYTES; ++i) ((int8_t *)&result)[i] = ((const int8_t *)both)[i + (i / item + which) * item];
    return result;
}

INLINE vector mixed(vector a, vector b, int item, int which) {
    vector both[2];
    for (int i = 0; i < VECTOR_BYTES; ++i) {
        ((int8_t *)both)[i + i / item * item] = ((const int8_t *)&a)[i];
        ((int8_t *)both)[i + (i / item + 1) * item] = ((const int8_t *)&b)[i];
    }
    return both[which];
}

INLINE vector load_bytes(const int8_t *from, int count) {
    vector x;
    for (int i = 0; i < VECTOR_BYTES; ++i) ((int8_t *)&x)[i] = i < count ? from[i] : 0;
    return x;
}

INLINE void store_bytes(int8_t *to, vector x, int count) {
    for (int i = 0; i < count && i < VECTOR_BYTES; ++i) to[i] = ((const int8_t *)&x)[i];
}

typedef int16_t aliased_half __attribute__((may_alias));

INLINE vector narrowed(const vector words[], int item, int low, int high) {
    vector result;
    for (int i = 0; i < VECTOR_BYTES / item; ++i) {
        const int32_t x = minimum_i32(maximum_i32(lane_of(words, i), low), high);
        if (item == 2) ((aliased_half *)&result)[i] = (int16_t)x;
        else ((int8_t *)&result)[i] = (int8_t)x;
    }
    return result;
}

LANEWISE(widened(const vector stored[], int item, int q),
         item == 2 ? ((const aliased_half *)stored)[q * LANES + i] : ((const int8_t *)stored)[q * LANES + i])
#endif

/* Transposes [rows][columns] to [columns][rows], and returns the buffer that has the result: `data` or `spare`.
 * `columns` is a power of two, and `count` is an even number of vectors. Each pass moves the even items to the front. */
INLINE vector *to_columns(vector *data, vector *spare, int count, int columns, int item) {
    ROLLED for (; columns > 1; columns /= 2) {
        vector *const restrict to = spare;
        const vector *const restrict from = data;
        BY_TWO for (int i = 0; i < count / 2; ++i) {
            const vector a = from[2 * i], b = from[2 * i + 1];
            to[i] = dealt(a, b, item, 0), to[i + count / 2] = dealt(a, b, item, 1);
        }
        spare = data, data = to;
    }
    return data;
}

/* The inverse of to_columns. */
INLINE vector *to_rows(vector *data, vector *spare, int count, int columns, int item) {
    ROLLED for (; columns > 1; columns /= 2) {
        vector *const restrict to = spare;
        const vector *const restrict from = data;
        BY_TWO for (int i = 0; i < count / 2; ++i) {
            const vector a = from[i], b = from[i + count / 2];
            to[2 * i] = mixed(a, b, item, 0), to[2 * i + 1] = mixed(a, b, item, 1);
        }
        spare = data, data = to;
    }
    return data;
}

/* Widens `count` items to words, and may write three vectors more.
 * Here and in narrow_run the rest is no loop: LLVM 22 miscounts a hardware loop that has a second exit. */
INLINE void widen_run(vector *restrict words, const int8_t *restrict from, int count, int item) {
    vector stored[2];
    ROLLED for (; count >= VECTOR_BYTES; count -= VECTOR_BYTES, from += item * VECTOR_BYTES, words += 4) {
        FOR_EACH_OF(i, item, 2) stored[i] = load_lanes(from + i * VECTOR_BYTES, LANES);
        FOUR(words[i] = widened(stored, item, i));
    }
    if (count == 0) return;
    FOR_EACH_OF(i, item, 2) stored[i] = count * item > i * VECTOR_BYTES ? load_bytes(from + i * VECTOR_BYTES, count * item - i * VECTOR_BYTES) : WORDS(0);
    FOUR(words[i] = widened(stored, item, i));
}

INLINE void narrow_run(int8_t *restrict to, const vector *restrict words, int count, int item, int low, int high) {
    int bytes = count * item;
    ROLLED for (; bytes >= 2 * VECTOR_BYTES; bytes -= 2 * VECTOR_BYTES, to += 2 * VECTOR_BYTES, words += 8 / item) {
        const vector first = narrowed(words, item, low, high), second = narrowed(words + 4 / item, item, low, high);
        store_lanes(to, first, LANES), store_lanes(to + VECTOR_BYTES, second, LANES);
    }
    if (bytes > 0) store_bytes(to, narrowed(words, item, low, high), bytes);
    if (bytes > VECTOR_BYTES) store_bytes(to + VECTOR_BYTES, narrowed(words + 4 / item, item, low, high), bytes - VECTOR_BYTES);
}

INLINE vector sum_of_pairs(vector a, vector b) { return add_words(dealt(a, b, 4, 0), dealt(a, b, 4, 1)); }

/* Returns the sum of each of 32 vectors, in the lane of that number. It overwrites the first. */
static __attribute__((noinline, unused)) vector *sum_each(vector *rows) {
    vector sums[LANES / 2];
    FOR_EACH_OF(i, 16, 16) sums[i] = sum_of_pairs(rows[2 * i], rows[2 * i + 1]);
    UNROLLED for (int count = 8; count > 0; count /= 2) FOR_EACH_OF(i, count, 8) sums[i] = sum_of_pairs(sums[2 * i], sums[2 * i + 1]);
    *rows = *sums;
    return rows;
}
