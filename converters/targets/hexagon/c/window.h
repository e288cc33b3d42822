/* Sliding windows over a channels-last image. */
#include "vector.h"

typedef struct {
    int height, width, channels;
    int kernel_y, kernel_x, stride_y, stride_x, dilation_y, dilation_x, top, left;
    int out_height, out_width;
} window;

INLINE int padded_height(window w) { return (w.out_height - 1) * w.stride_y + (w.kernel_y - 1) * w.dilation_y + 1; }
INLINE int padded_width(window w) { return (w.out_width - 1) * w.stride_x + (w.kernel_x - 1) * w.dilation_x + 1; }

/* The last group of `pixels` steps back to end with the row, and writes some outputs again. */
INLINE int start_within_row(int start, int pixels, window w) {
    return w.out_width % pixels ? minimum_i32(start, w.out_width - pixels) : start;
}

INLINE void fill_bytes(int8_t *to, int value, int count) {
#if USE_HVX
    for (int i = 0; i < count; i += VECTOR_BYTES) {
        if (count - i >= VECTOR_BYTES) store(to + i, HVX(lvsplatb)(value));
        else store_first(to + i, HVX(lvsplatb)(value), count - i);
    }
#else
    for (int i = 0; i < count; ++i) to[i] = (int8_t)value;
#endif
}

INLINE void copy_bytes(int8_t *restrict to, const int8_t *restrict from, int count) {
#if USE_HVX
    if (count >= VECTOR_BYTES) {
        for (int i = 0; i < count - VECTOR_BYTES; i += VECTOR_BYTES) store(to + i, load(from + i));
        store(to + count - VECTOR_BYTES, load(from + count - VECTOR_BYTES));
        return;
    }
#endif
    for (int i = 0; i < count; ++i) to[i] = from[i];
}

/* Copies what the windows see of an image, with `zero` around it and `depth` bytes to a pixel. */
INLINE void stage_image(int8_t *restrict to, const int8_t *restrict from, window w, int depth, int zero) {
    const int row_bytes = padded_width(w) * depth;
    const int rows = minimum_i32(w.height, padded_height(w) - w.top);
    const int columns = minimum_i32(w.width, padded_width(w) - w.left);
    fill_bytes(to, zero, padded_height(w) * row_bytes);
#if USE_HVX
    const int together = depth == w.channels ? 0 : VECTOR_BYTES / depth; /* Pixels that one vector widens. */
    vector places, padding;
    for (int i = 0; together && i < VECTOR_BYTES; ++i) {
        ((int8_t *)&places)[i] = (int8_t)(i % depth < w.channels ? i / depth * w.channels + i % depth : NO_BYTE);
        ((int8_t *)&padding)[i] = (int8_t)(i % depth < w.channels ? 0 : zero);
    }
#endif
    for (int y = 0; y < rows && columns > 0; ++y) {
        int8_t *row = to + (y + w.top) * row_bytes + w.left * depth;
        const int8_t *source = from + y * w.width * w.channels;
        if (depth == w.channels) copy_bytes(row, source, columns * depth);
#if USE_HVX
        else if (together)
            for (int x = 0; x < columns; x += together) {
                const vector bytes = load_before(source + x * w.channels, from + w.height * w.width * w.channels);
                store_before(row + x * depth, pick_bytes(padding, bytes, places, VECTOR_BYTES), row + columns * depth);
            }
#endif
        else for (int x = 0; x < columns; ++x) copy_bytes(row + x * depth, source + x * w.channels, w.channels);
    }
}
