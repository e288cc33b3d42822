/* From a plane of bytes for each of a few channels, to channels-last. */
#include "vector.h"

typedef struct {
    int channels, pixels;
} interleave_shape;

INLINE void interleave(const void *planes, void *result, share part, interleave_shape s) {
    const range own = range_of_part(s.pixels, VECTOR_BYTES / s.channels, part);
    const int8_t *restrict in = planes;
    int8_t *restrict out = result;
#if USE_HVX
    const int together = VECTOR_BYTES / s.channels, size = s.channels * s.pixels;
    vector places;
    for (int i = 0; i < VECTOR_BYTES; ++i)
        ((int8_t *)&places)[i] = (int8_t)(i % s.channels == 0 && i / s.channels < together ? i / s.channels : NO_BYTE);
    for (int pixel = own.first; pixel < own.end; pixel += together) {
        vector bytes = HVX(vd0)();
        for (int c = 0; c < s.channels; ++c)
            bytes = pick_bytes(bytes, load_before(in + c * s.pixels + pixel, in + size), HVX(vror)(places, -c), together);
        store_before(out + pixel * s.channels, bytes, out + own.end * s.channels);
    }
#else
    for (int pixel = own.first; pixel < own.end; ++pixel)
        for (int c = 0; c < s.channels; ++c) out[pixel * s.channels + c] = in[c * s.pixels + pixel];
#endif
}
