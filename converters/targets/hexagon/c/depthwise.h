/* Depthwise convolution, and with weights of 1, the average pool.
 *
 * A vector holds a chunk of 128 neighbouring outputs of a span. A span is one pixel, or several where that fills the
 * vectors better: then its channels repeat in the weights.
 *
 * With a stride, the input's columns are first deinterleaved into planes, so that neighbouring outputs again read
 * neighbouring bytes.
 *
 * Widening deinterleaves the lanes: 16-bit weights are [even, odd][64], and biases, multipliers and downs are
 * [lane % 4 = 0, 2, 1, 3][32]. 8-bit weights are in order.
 *
 * weights: [chunk][tap][128]      biases: [chunk][128]      multipliers, downs: [divisor][chunk][128]
 */
#include "scaling.h"
#include "window.h"

typedef struct {
    window w;
    output_grid grid;
    int pixels;       /* The pixels in a span. */
    int planes;       /* The stride, or 1. */
    int byte_weights; /* The weights fit int8, and the products of two adjacent taps sum within int16. */
    int pooling;      /* One set of weights serves every tap. */
    int divides;      /* `divisors` picks each output's multipliers and downs. */
    int raw;          /* The output is the int32 accumulator. */
    int band;         /* How many output rows are staged at a time. */
    int planes_at, plane_bytes, spare_at; /* Offsets and sizes in scratch. */
} depthwise_shape;

/* The weights and requantization data of one chunk. */
typedef struct {
    const void *weights;
    const int32_t *biases, *multipliers, *downs;
} depthwise_filters;

INLINE int depthwise_taps(depthwise_shape s) { return s.w.kernel_y * s.w.kernel_x; }
INLINE int depthwise_lanes(depthwise_shape s) { return (s.pixels * s.w.channels + VECTOR_BYTES - 1) / VECTOR_BYTES * VECTOR_BYTES; }
INLINE int depthwise_plane_width(depthwise_shape s) { return (columns_seen(s.w.out_width, s.w) + s.planes - 1) / s.planes; }

INLINE const int8_t *depthwise_tap(const int8_t *corner, int y, int x, depthwise_shape s) {
    const int column = x * s.w.dilation_x;
    return corner + column % s.planes * s.plane_bytes + (y * s.w.dilation_y * depthwise_plane_width(s) + column / s.planes) * s.w.channels;
}

/* Deinterleaves pixel `i` to plane `i % planes`. Each plane holds `pixels` pixels and a spare vector. */
static __attribute__((noinline, unused)) void deal_pixels(int8_t *restrict to, const int8_t *restrict from, int pixels,
                                                          int channels, int planes, int plane_bytes) {
#if USE_HVX
    if (planes == 2 && VECTOR_BYTES % channels == 0) {
        const vector *in = (const vector *)from;
#pragma clang loop unroll_count(2)
        for (int i = 0; i < pixels * channels; i += VECTOR_BYTES, in += 2) {
            const vector_pair dealt = HVX(vdealvdd)(in[1], in[0], -channels);
            *(vector *)(to + i) = HVX(lo)(dealt), *(vector *)(to + plane_bytes + i) = HVX(hi)(dealt);
        }
        return;
    }
#endif
    for (int plane = 0; plane < planes; ++plane, to += plane_bytes, from += channels)
        for (int x = 0; x < pixels; ++x) {
            const int8_t *pixel = from + x * planes * channels;
            copy_spilling(to + x * channels, pixel, channels, pixel + channels + VECTOR_BYTES);
        }
}

#if USE_HVX
#define DEPTHWISE_MOST_UNROLLED 49

/* Sums the products of tap `first` and, if there is one, the next tap. */
INLINE vector_pair depthwise_two_products(const int8_t *corner, const vector *weights, int first, depthwise_shape s) {
    const int next = first + 1, width = s.w.kernel_x;
    const vector_pair products = HVX(vmpybv)(load(depthwise_tap(corner, first / width, first % width, s)), weights[first]);
    if (next == depthwise_taps(s)) return products;
    return HVX(vmpybv_acc)(products, load(depthwise_tap(corner, next / width, next % width, s)), weights[next]);
}

INLINE void depthwise_sums(vector sums[], const int8_t *restrict corner, depthwise_filters f, depthwise_shape s) {
    const vector *weights = f.weights;
    /* Volatile forces a reload each time. Kept in register pairs, the biases would spill, which LLVM 22 miscompiles. */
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
                const vector_pair wide = HVX(vsb)(load(depthwise_tap(corner, y, x, s)));
                even = HVX(vmpyhv_acc)(even, HVX(lo)(wide), weights[0]);
                odd = HVX(vmpyhv_acc)(odd, HVX(hi)(wide), weights[1]);
            }
        }
    }
    sums[0] = HVX(lo)(even), sums[1] = HVX(hi)(even), sums[2] = HVX(lo)(odd), sums[3] = HVX(hi)(odd);
}

INLINE void depthwise_store_sums(int8_t *out, const vector sums[]) {
    const vector_pair first = HVX(vshuffvdd)(sums[2], sums[0], -4), second = HVX(vshuffvdd)(sums[3], sums[1], -4);
    const vector_pair low = HVX(vshuffvdd)(HVX(lo)(second), HVX(lo)(first), -8);
    const vector_pair high = HVX(vshuffvdd)(HVX(hi)(second), HVX(hi)(first), -8);
    store(out, HVX(lo)(low)), store(out + VECTOR_BYTES, HVX(hi)(low));
    store(out + 2 * VECTOR_BYTES, HVX(lo)(high)), store(out + 3 * VECTOR_BYTES, HVX(hi)(high));
}
#else
INLINE int32_t depthwise_lane(const int8_t *restrict corner, int lane, depthwise_filters f, depthwise_shape s) {
    const int half = lane % 2 * 64 + lane / 2, word = lane % 2 * 64 + lane / 2 % 2 * 32 + lane / 4;
    int32_t sum = f.biases[word];
    for (int y = 0; y < s.w.kernel_y; ++y) {
        for (int x = 0; x < s.w.kernel_x; ++x) {
            const int at = s.pooling ? 0 : (y * s.w.kernel_x + x) * VECTOR_BYTES;
            const int weight = s.byte_weights ? ((const int8_t *)f.weights)[at + lane] : ((const int16_t *)f.weights)[at + half];
            sum = add_i32(sum, depthwise_tap(corner, y, x, s)[lane] * weight);
        }
    }
    return s.raw ? sum : requantize(sum, f.multipliers[word], f.downs[word], s.grid);
}
#endif

/* Computes one chunk of each span in a row. The chunk has `count` outputs, but may write a whole vector. */
INLINE void depthwise_row(const int8_t *restrict in, depthwise_filters chunk, const int16_t *divisors, int8_t *restrict out,
                          int count, depthwise_shape s) {
    const window w = s.w;
#if USE_HVX
    (void)count;
    vector pending = HVX(vd0)(); /* Delays each store, so that the next span's loads overlap this span's end. */
    int8_t *pending_at = out;
#pragma clang loop unroll(disable)
#endif
    for (int start = 0; start < w.out_width; start += s.pixels) {
        /* The last span steps back to end with the row, and writes some outputs again. */
        const int x = w.out_width % s.pixels ? minimum_i32(start, w.out_width - s.pixels) : start;
        const int scales = s.divides ? divisors[x] * depthwise_lanes(s) : 0;
        const depthwise_filters f = {chunk.weights, chunk.biases, chunk.multipliers + scales, chunk.downs + scales};
        const int8_t *corner = in + x * (w.stride_x / s.planes) * w.channels;
#if USE_HVX
        vector sums[4];
        depthwise_sums(sums, corner, f, s);
        if (s.raw) {
            depthwise_store_sums(out + 4 * x * w.channels, sums);
            continue;
        }
        UNROLLED for (int v = 0; v < 4; ++v) sums[v] = scale_sums(sums[v], ((const vector *)f.multipliers)[v], ((const vector *)f.downs)[v], s.grid);
        store(pending_at, pending);
        pending = interleave_bytes(sums, s.grid), pending_at = out + x * w.channels;
#else
        for (int lane = 0; lane < count; ++lane) {
            const int32_t result = depthwise_lane(corner, lane, f, s);
            if (s.raw) ((four_bytes *)out)[x * w.channels + lane] = (uint32_t)result;
            else out[x * w.channels + lane] = (int8_t)result;
        }
#endif
    }
#if USE_HVX
    if (!s.raw) store(pending_at, pending);
#endif
}

/* Scratch holds a band of the padded image, its planes, and a row of outputs, each with room for whole vectors. */
INLINE void depthwise(const int8_t *in, const void *restrict weights, const int32_t *restrict biases,
                      const int32_t *restrict multipliers, const int32_t *restrict downs, const int16_t *divisors,
                      const int32_t *zeros, void *restrict result, uint8_t *restrict scratch, share part, depthwise_shape s) {
    s.grid.zero = zeros[1];
    const window w = s.w;
    const int span = s.pixels * w.channels, lanes = depthwise_lanes(s), item = s.raw ? 4 : 1, width = depthwise_plane_width(s);
    const int row_size = w.out_width * w.channels, weight_bytes = (s.pooling ? 1 : depthwise_taps(s)) * (s.byte_weights ? 1 : 2);
    int8_t *staged = (int8_t *)scratch, *image = staged + s.planes_at, *spare_row = staged + s.spare_at;
    const range rows = range_of_part(w.out_height, 1, part);
    for (int top = rows.first; top < rows.end; top += s.band) {
        const int bottom = minimum_i32(top + s.band, rows.end), seen = rows_seen(bottom - top, w);
        stage(staged, &(patch){in, w.height, w.width, w.channels, w.channels, top * w.stride_y - w.top, -w.left, seen,
                               width * s.planes, zeros[0], w.channels, NULL, 0});
        if (s.planes > 1) deal_pixels(image, staged, seen * width, w.channels, s.planes, s.plane_bytes);
        if (s.band < w.out_height) prefetch_rows(in, bottom, minimum_i32(bottom + s.band, rows.end), w.channels, w);
        for (int y = top; y < bottom; ++y) {
            /* The last chunk goes first, so that the others overwrite its overrun. Only the part's end has no room for
             * that. */
            int8_t *out = (int8_t *)result + y * row_size * item;
            int8_t *row = span < lanes && (rows.end - 1 - y) * row_size < VECTOR_BYTES ? spare_row : out;
#if USE_HVX
#pragma clang loop unroll(disable)
#endif
            for (int first = lanes - VECTOR_BYTES; first >= 0; first -= VECTOR_BYTES) {
                const depthwise_filters f = {(const int8_t *)weights + first * weight_bytes, biases + first, multipliers + first, downs + first};
                depthwise_row(image + (y - top) * w.stride_y * width * w.channels + first, f, divisors + s.divides * y * w.out_width,
                              row + first * item, minimum_i32(VECTOR_BYTES, span - first), s);
            }
            if (row == spare_row) copy_bytes(out, row, row_size * item);
        }
    }
}
