/* Max pool: first down the rows of a window, into scratch, and then along that row. */
#include "window.h"

typedef struct {
    window w;
} max_pool_shape;

/* Takes each column's maximum over the input rows of output row `y`. Taps outside the image are skipped. */
INLINE void max_pool_columns(const int8_t *restrict in, int8_t *restrict peaks, int y, int count, window w) {
    const int row_bytes = w.width * w.channels;
    fill_spilling(peaks, INT8_MIN, count);
    for (int tap = 0; tap < w.kernel_y; ++tap) {
        const int row = y * w.stride_y - w.top + tap * w.dilation_y;
        if (row < 0 || row >= w.height) continue;
        const int8_t *from = in + row * row_bytes;
#if USE_HVX
        int i = 0;
        for (; i + VECTOR_BYTES <= count; i += VECTOR_BYTES) *(vector *)(peaks + i) = HVX(vmaxb)(*(vector *)(peaks + i), load(from + i));
        if (i < count) store_first(peaks + i, HVX(vmaxb)(*(vector *)(peaks + i), load_before(from + i, from + count)), count - i);
#else
        for (int i = 0; i < count; ++i) peaks[i] = maximum_i8(peaks[i], from[i]);
#endif
    }
}

/* Scratch holds a padded row, with a spare vector on each side. The unpadded part starts on a vector boundary. */
INLINE void max_pool(const int8_t *restrict in, int8_t *restrict out, uint8_t *restrict scratch, share part, max_pool_shape s) {
    const window w = s.w;
    const int seen = columns_seen(w.out_width, w), row_bytes = w.out_width * w.channels;
    const int before = w.left * w.channels, columns = maximum_i32(minimum_i32(w.width, seen - w.left), 0);
    int8_t *padded = (int8_t *)scratch + (VECTOR_BYTES - before % VECTOR_BYTES);
    const range rows = range_of_part(w.out_height, 1, part);
    const int8_t *end = out + rows.end * row_bytes;
    out += rows.first * row_bytes;
    fill_spilling(padded, INT8_MIN, seen * w.channels);
    for (int y = rows.first; y < rows.end; ++y) {
        if (columns) max_pool_columns(in, padded + before, y, columns * w.channels, w);
        for (int x = 0; x < w.out_width; ++x, out += w.channels) {
            for (int first = 0; first < w.channels; first += USE_HVX ? VECTOR_BYTES : 1) {
                const int8_t *taps = padded + x * w.stride_x * w.channels + first;
#if USE_HVX
                vector peak = load(taps);
                for (int tap = 1; tap < w.kernel_x; ++tap) peak = HVX(vmaxb)(peak, load(taps + tap * w.dilation_x * w.channels));
                store_before(out + first, peak, end); /* The next pixels overwrite any overrun. */
#else
                (void)end;
                out[first] = *taps;
                for (int tap = 1; tap < w.kernel_x; ++tap) out[first] = maximum_i8(out[first], taps[tap * w.dilation_x * w.channels]);
#endif
            }
        }
    }
}
