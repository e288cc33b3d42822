/* Sliding windows over a channels-last image. */
#include "vector.h"

typedef struct {
    int height, width, channels;
    int kernel_y, kernel_x, stride_y, stride_x, dilation_y, dilation_x, top, left;
    int out_height, out_width;
} window;

/* These return the input rows or columns that `outputs` windows cover. */
INLINE int rows_seen(int outputs, window w) { return (outputs - 1) * w.stride_y + (w.kernel_y - 1) * w.dilation_y + 1; }
INLINE int columns_seen(int outputs, window w) { return (outputs - 1) * w.stride_x + (w.kernel_x - 1) * w.dilation_x + 1; }

/* fill_spilling and copy_spilling may write up to one vector past the end. */
INLINE void fill_spilling(int8_t *to, int value, int count) {
#if USE_HVX
#pragma clang loop unroll(disable)
    for (int i = 0; i < count; i += VECTOR_BYTES) store(to + i, HVX(lvsplatb)(value));
#else
    for (int i = 0; i < count; ++i) to[i] = (int8_t)value;
#endif
}

/* Copies without reading at or past `end`. */
INLINE void copy_spilling(int8_t *restrict to, const int8_t *restrict from, int count, const int8_t *end) {
#if USE_HVX
#pragma clang loop unroll(disable)
    for (; count > VECTOR_BYTES; count -= VECTOR_BYTES, to += VECTOR_BYTES, from += VECTOR_BYTES) store(to, load(from));
    store(to, load_before(from, end));
#else
    (void)end;
    for (int i = 0; i < count; ++i) to[i] = from[i];
#endif
}

static __attribute__((noinline, unused)) void copy_bytes(int8_t *restrict to, const int8_t *restrict from, int count) {
#if USE_HVX
#pragma clang loop unroll(disable)
    for (int i = 0; i < count; i += VECTOR_BYTES) store_before(to + i, load_before(from + i, from + count), to + count);
#else
    for (int i = 0; i < count; ++i) to[i] = from[i];
#endif
}

/* A rectangle of an image, which may reach beyond its edges. */
typedef struct {
    const int8_t *image;
    int height, width, channels;
    int pitch; /* The bytes from one pixel to the next. It exceeds `channels` in a grouped convolution. */
    int top, left, rows, columns;
    int zero;             /* The padding value. */
    int depth;            /* The bytes per pixel in the copy. Those beyond `channels` are undefined. */
    const int8_t *places; /* If `depth` differs from `pitch`, each lane's source byte for a vector of pixels. */
    int together;         /* The pixels in that vector. */
} patch;

INLINE void stage_pixels(int8_t *restrict to, const int8_t *restrict from, int count, const int8_t *end, patch p) {
    if (p.depth == p.pitch) {
        copy_spilling(to, from, count * p.depth, end);
        return;
    }
#if USE_HVX
    if (p.together > 1) {
        const vector places = load(p.places);
#pragma clang loop unroll(disable)
        for (; count > 0; count -= p.together, to += p.together * p.depth, from += p.together * p.pitch)
            store(to, pick_bytes(HVX(vd0)(), load_before(from, end), places, VECTOR_BYTES));
        return;
    }
#endif
    for (; count > 0; --count, to += p.depth, from += p.pitch) {
        if (!USE_HVX) fill_spilling(to, 0, p.depth);
        copy_spilling(to, from, p.channels, end);
    }
}

/* Copies the patch with its padding, in order, and may write one vector past the end. */
static __attribute__((noinline, unused)) void stage(int8_t *restrict to, const patch *wanted) {
    const patch p = *wanted;
    const int8_t *end = p.image + (p.height * p.width - 1) * p.pitch + p.channels;
    const int before = minimum_i32(maximum_i32(-p.left, 0), p.columns);
    const int inside = minimum_i32(p.columns, p.width - p.left) - before, row_bytes = p.columns * p.depth;
    int8_t *done = to; /* One row's padding on the right and the next one's on the left are a single run. */
    for (int y = maximum_i32(-p.top, 0); inside > 0 && y < minimum_i32(p.rows, p.height - p.top); ++y) {
        int8_t *first = to + y * row_bytes + before * p.depth;
        fill_spilling(done, p.zero, (int)(first - done));
        stage_pixels(first, p.image + ((p.top + y) * p.width + p.left + before) * p.pitch, inside, end, p);
        done = first + inside * p.depth;
    }
    fill_spilling(done, p.zero, (int)(to + p.rows * row_bytes - done));
}

/* Views an image of one row as an image of one column. */
INLINE window row_as_column(window w) {
    return (window){w.width, 1, w.channels, w.kernel_x, 1, w.stride_x, 1, w.dilation_x, 1, w.left, 0, w.out_width, 1};
}

/* Asks the L2 cache for the input of the output rows from `first` up to `end`. */
INLINE void prefetch_rows(const int8_t *image, int first, int end, int pitch, window w) {
    const int top = maximum_i32(first * w.stride_y - w.top, 0);
    const int bottom = minimum_i32(first * w.stride_y - w.top + rows_seen(end - first, w), w.height);
    if (first < end && top < bottom) prefetch(image + top * w.width * pitch, ((bottom - top) * w.width - 1) * pitch);
}
