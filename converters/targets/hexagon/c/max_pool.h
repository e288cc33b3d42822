/* Max pool. Taps outside the image are skipped, so nothing is padded. */
#include "window.h"

typedef struct {
    window w;
} max_pool_shape;

INLINE void max_pool(const int8_t *restrict in, int8_t *restrict out, max_pool_shape s) {
    const window w = s.w;
    const int lanes = USE_HVX ? VECTOR_BYTES : 1;
    for (int y = 0; y < w.out_height; ++y) {
        for (int x = 0; x < w.out_width; ++x, out += w.channels) {
            for (int first = 0; first < w.channels; first += lanes) {
#if USE_HVX
                vector peak = HVX(lvsplatb)(INT8_MIN);
#else
                int8_t peak = INT8_MIN;
#endif
                for (int tap_y = 0; tap_y < w.kernel_y; ++tap_y) {
                    const int row = y * w.stride_y - w.top + tap_y * w.dilation_y;
                    if (row < 0 || row >= w.height) continue;
                    for (int tap_x = 0; tap_x < w.kernel_x; ++tap_x) {
                        const int column = x * w.stride_x - w.left + tap_x * w.dilation_x;
                        if (column < 0 || column >= w.width) continue;
                        const int8_t *at = in + (row * w.width + column) * w.channels + first;
#if USE_HVX
                        peak = HVX(vmaxb)(peak, load_before(at, in + w.height * w.width * w.channels));
#else
                        peak = maximum_i8(peak, *at);
#endif
                    }
                }
#if USE_HVX
                store_first(out + first, peak, minimum_i32(VECTOR_BYTES, w.channels - first));
#else
                out[first] = peak;
#endif
            }
        }
    }
}
