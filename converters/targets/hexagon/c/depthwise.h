/* Depthwise convolution, and with weights of 1, the average pool.
 *
 * A vector holds a chunk of 128 neighbouring outputs of a span. A span is one pixel, or several where that fills the
 * vectors better: then its channels repeat in the weights.
 *
 * Widening deals the lanes out: 16-bit weights and multipliers are [even, odd][64], and biases and shifts are
 * [lane % 4 = 0, 2, 1, 3][32]. 8-bit weights are in order.
 *
 * weights: [chunk][tap][128]      biases: [chunk][128]      shifts, multipliers: [divisor][chunk][128]
 */
#include "window.h"

typedef struct {
    window w;
    output_grid grid;
    int input_zero;
    int pixels;       /* In a span. */
    int byte_weights; /* They fit 8 bits, and the products of two neighbouring taps sum within 16. */
    int pooling;      /* One set of weights serves every tap, and `divisors` picks each output's shifts and multipliers. */
} depthwise_shape;

/* What belongs to one chunk. */
typedef struct {
    const void *weights;
    const int32_t *biases, *shifts;
    const int16_t *multipliers;
} depthwise_filters;

INLINE int depthwise_taps(depthwise_shape s) { return s.w.kernel_y * s.w.kernel_x; }
INLINE int depthwise_lanes(depthwise_shape s) { return (s.pixels * s.w.channels + VECTOR_BYTES - 1) / VECTOR_BYTES * VECTOR_BYTES; }

INLINE const int8_t *depthwise_tap(const int8_t *corner, int y, int x, window w) {
    return corner + (y * w.dilation_y * padded_width(w) + x * w.dilation_x) * w.channels;
}

#if USE_HVX
#define DEPTHWISE_MOST_UNROLLED 49

/* Of the taps `first` and, if there is one, the next. */
INLINE vector_pair depthwise_two_products(const int8_t *corner, const vector *weights, int first, depthwise_shape s) {
    const int next = first + 1, width = s.w.kernel_x;
    const vector_pair products = HVX(vmpybv)(load(depthwise_tap(corner, first / width, first % width, s.w)), weights[first]);
    if (next == depthwise_taps(s)) return products;
    return HVX(vmpybv_acc)(products, load(depthwise_tap(corner, next / width, next % width, s.w)), weights[next]);
}

INLINE vector depthwise_vector(const int8_t *restrict corner, depthwise_filters f, depthwise_shape s) {
    const vector *weights = f.weights, *amounts = (const vector *)f.shifts;
    /* Volatile, so that they are read each time. Kept in pairs of registers they spill, which LLVM 22 gets wrong. */
    const volatile vector *start = (const vector *)f.biases;
    vector_pair even = HVX(vcombine)(start[1], start[0]), odd = HVX(vcombine)(start[3], start[2]);
    if (s.byte_weights) {
        UNROLLED for (int tap = 0; tap < DEPTHWISE_MOST_UNROLLED; tap += 4) {
            if (tap >= depthwise_taps(s)) continue;
            const vector_pair a = depthwise_two_products(corner, weights, tap, s);
            if (tap + 2 < depthwise_taps(s)) {
                const vector_pair b = depthwise_two_products(corner, weights, tap + 2, s);
                even = HVX(vaddhw_acc)(even, HVX(lo)(a), HVX(lo)(b)), odd = HVX(vaddhw_acc)(odd, HVX(hi)(a), HVX(hi)(b));
            } else {
                even = HVX(vmpyh_acc)(even, HVX(lo)(a), 0x00010001), odd = HVX(vmpyh_acc)(odd, HVX(hi)(a), 0x00010001);
            }
        }
    } else {
        for (int y = 0; y < s.w.kernel_y; ++y) {
            for (int x = 0; x < s.w.kernel_x; ++x, weights += s.pooling ? 0 : 2) {
                const vector_pair wide = HVX(vsb)(load(depthwise_tap(corner, y, x, s.w)));
                even = HVX(vmpyhv_acc)(even, HVX(lo)(wide), weights[0]);
                odd = HVX(vmpyhv_acc)(odd, HVX(hi)(wide), weights[1]);
            }
        }
    }
    const vector *factors = (const vector *)f.multipliers;
    return interleave_bytes(
        scale_sums(HVX(vasrwv)(HVX(lo)(even), amounts[0]), HVX(vasrwv)(HVX(hi)(even), amounts[1]), factors[0], s.grid),
        scale_sums(HVX(vasrwv)(HVX(lo)(odd), amounts[2]), HVX(vasrwv)(HVX(hi)(odd), amounts[3]), factors[1], s.grid),
        s.grid);
}
#else
INLINE int8_t depthwise_lane(const int8_t *restrict corner, int lane, depthwise_filters f, depthwise_shape s) {
    const int half = lane % 2 * 64 + lane / 2, word = lane % 2 * 64 + lane / 2 % 2 * 32 + lane / 4;
    int32_t sum = f.biases[word];
    for (int y = 0; y < s.w.kernel_y; ++y) {
        for (int x = 0; x < s.w.kernel_x; ++x) {
            const int at = s.pooling ? 0 : (y * s.w.kernel_x + x) * VECTOR_BYTES;
            const int weight = s.byte_weights ? ((const int8_t *)f.weights)[at + lane] : ((const int16_t *)f.weights)[at + half];
            sum = add_i32(sum, depthwise_tap(corner, y, x, s.w)[lane] * weight);
        }
    }
    return requantize(sum, f.shifts[word], f.multipliers[half], s.grid);
}
#endif

/* One chunk of each span in a row. It has `count` outputs, and may spill up to a whole vector. */
INLINE void depthwise_row(const int8_t *restrict in, depthwise_filters chunk, const int16_t *divisors, int8_t *restrict out,
                          int count, depthwise_shape s) {
    const window w = s.w;
#if USE_HVX
    (void)count;
    vector pending = HVX(vd0)(); /* A store waits for the next span's loads, so that those overlap this one's last steps. */
    int8_t *pending_at = out;
#pragma clang loop unroll(disable)
#endif
    for (int start = 0; start < w.out_width; start += s.pixels) {
        const int x = start_within_row(start, s.pixels, w);
        const int scales = s.pooling ? divisors[x] * depthwise_lanes(s) : 0;
        const depthwise_filters f = {chunk.weights, chunk.biases, chunk.shifts + scales, chunk.multipliers + scales};
        const int8_t *corner = in + x * w.stride_x * w.channels;
#if USE_HVX
        const vector bytes = depthwise_vector(corner, f, s);
        store(pending_at, pending);
        pending = bytes, pending_at = out + x * w.channels;
#else
        for (int lane = 0; lane < count; ++lane) out[x * w.channels + lane] = depthwise_lane(corner, lane, f, s);
#endif
    }
#if USE_HVX
    store(pending_at, pending);
#endif
}

/* Scratch holds the padded image and then a row of outputs, each with a vector more: every load and store is whole. */
INLINE void depthwise(const int8_t *in, const void *restrict weights, const int32_t *restrict biases,
                      const int32_t *restrict shifts, const int16_t *restrict multipliers, const int16_t *divisors,
                      int8_t *restrict out, uint8_t *restrict scratch, depthwise_shape s) {
    const window w = s.w;
    const int span = s.pixels * w.channels, lanes = depthwise_lanes(s);
    const int row_bytes = w.out_width * w.channels, weight_bytes = (s.pooling ? 1 : depthwise_taps(s)) * (s.byte_weights ? 1 : 2);
    int8_t *image = (int8_t *)scratch, *spare_row = image + padded_height(w) * padded_width(w) * w.channels + VECTOR_BYTES;
    stage_image(image, in, w, w.channels, s.input_zero);
    for (int y = 0; y < w.out_height; ++y, out += row_bytes) {
        /* The last chunk goes first, so that others overwrite what it spills. Only the output's end has no room for it. */
        int8_t *row = span < lanes && (w.out_height - 1 - y) * row_bytes < VECTOR_BYTES ? spare_row : out;
        for (int first = lanes - VECTOR_BYTES; first >= 0; first -= VECTOR_BYTES) {
            const depthwise_filters f = {(const int8_t *)weights + first * weight_bytes, biases + first, shifts + first, multipliers + first};
            depthwise_row(image + y * w.stride_y * padded_width(w) * w.channels + first, f, divisors + s.pooling * y * w.out_width,
                          row + first, minimum_i32(VECTOR_BYTES, span - first), s);
        }
        if (row == spare_row) copy_bytes(out, row, row_bytes);
    }
}
