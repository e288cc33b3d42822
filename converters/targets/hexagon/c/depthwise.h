/* Depthwise convolution, and with weights of 1, the average pool. A vector holds 128 channels of one pixel.
 *
 * Widening deals the channels out: weights and multipliers are [even, odd][64], and biases and shifts are
 * [channel % 4 = 0, 2, 1, 3][32].
 *
 * weights: [chunk of 128][tap][128]      biases: [chunk][128]      shifts, multipliers: [divisor][chunk][128]
 */
#include "window.h"

typedef struct {
    window w;
    output_grid grid;
    int input_zero;
    int pooling;  /* One set of weights serves every tap, and `divisors` picks each output's shifts and multipliers. */
} depthwise_shape;

INLINE void depthwise_pixel(const int8_t *restrict corner, const int16_t *restrict weights,
                            const int32_t *restrict biases, const int32_t *restrict shifts,
                            const int16_t *restrict multipliers, int8_t *restrict out, int count, depthwise_shape s) {
    const window w = s.w;
    const int next_y = w.dilation_y * padded_width(w) * w.channels, next_x = w.dilation_x * w.channels;
    const int next_tap = s.pooling ? 0 : VECTOR_BYTES;
#if USE_HVX
    const vector *start = (const vector *)biases, *amounts = (const vector *)shifts;
    vector_pair even = HVX(vcombine)(start[1], start[0]), odd = HVX(vcombine)(start[3], start[2]);
    for (int y = 0; y < w.kernel_y; ++y) {
        for (int x = 0; x < w.kernel_x; ++x, weights += next_tap) {
            const vector_pair wide = HVX(vsb)(load(corner + y * next_y + x * next_x));
            even = HVX(vmpyhv_acc)(even, HVX(lo)(wide), ((const vector *)weights)[0]);
            odd = HVX(vmpyhv_acc)(odd, HVX(hi)(wide), ((const vector *)weights)[1]);
        }
    }
    const vector *factors = (const vector *)multipliers;
    const vector bytes = interleave_bytes(
        scale_sums(HVX(vasrwv)(HVX(lo)(even), amounts[0]), HVX(vasrwv)(HVX(hi)(even), amounts[1]), factors[0], s.grid),
        scale_sums(HVX(vasrwv)(HVX(lo)(odd), amounts[2]), HVX(vasrwv)(HVX(hi)(odd), amounts[3]), factors[1], s.grid),
        s.grid);
    if (count == VECTOR_BYTES) store(out, bytes);
    else store_first(out, bytes, count);
#else
    for (int channel = 0; channel < count; ++channel) {
        const int half = channel % 2 * 64 + channel / 2, word = channel % 2 * 64 + channel / 2 % 2 * 32 + channel / 4;
        int32_t sum = biases[word];
        for (int y = 0; y < w.kernel_y; ++y)
            for (int x = 0; x < w.kernel_x; ++x)
                sum = add_i32(sum, corner[y * next_y + x * next_x + channel] * weights[(y * w.kernel_x + x) * next_tap + half]);
        out[channel] = requantize(sum, shifts[word], multipliers[half], s.grid);
    }
#endif
}

/* Scratch holds the padded image and one vector more, so every load is whole. */
INLINE void depthwise(const int8_t *in, const int16_t *weights, const int32_t *biases, const int32_t *shifts,
                      const int16_t *multipliers, const int16_t *divisors, int8_t *out, uint8_t *scratch,
                      depthwise_shape s) {
    const window w = s.w;
    const int lanes = (w.channels + VECTOR_BYTES - 1) / VECTOR_BYTES * VECTOR_BYTES;
    stage_image((int8_t *)scratch, in, w, w.channels, s.input_zero);
    for (int y = 0; y < w.out_height; ++y) {
        for (int first = 0; first < w.channels; first += VECTOR_BYTES) {
            const int16_t *filters = weights + first * (s.pooling ? 1 : w.kernel_y * w.kernel_x);
            for (int x = 0; x < w.out_width; ++x) {
                const int pixel = y * w.out_width + x, scales = first + (s.pooling ? divisors[pixel] * lanes : 0);
                const int corner = (y * w.stride_y * padded_width(w) + x * w.stride_x) * w.channels + first;
                depthwise_pixel((const int8_t *)scratch + corner, filters, biases + first, shifts + scales,
                                multipliers + scales, out + pixel * w.channels + first,
                                minimum_i32(VECTOR_BYTES, w.channels - first), s);
            }
        }
    }
}
