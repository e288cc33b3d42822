/* Convolution, and with a 1x1 window, the matrix product.
 *
 * vrmpy multiplies 32 lanes of four unsigned bytes by four signed bytes from a scalar register, twice a packet.
 * So the weights are the vectors, stored 128 higher, and the activations are the scalars. That offset comes back
 * out as a multiple of each window's sum.
 *
 * weights: [block of 64 outputs][kernel y][kernel x][depth / 4][64][4]
 * biases, shifts, multipliers, weight_offsets: [block][64]
 */
#include "conv_windows.h"

#define CONV_BLOCK 64
#define CONV_LANES 32
#define CONV_MOST_PIXELS 8
#define CONV_MOST_VECTORS 4 /* Of sums, for one pixel. */

/* What belongs to output channels, from some channel on. */
typedef struct {
    const uint8_t *weights;
    const int32_t *biases, *shifts, *weight_offsets;
    const int16_t *multipliers;
} conv_filters;

INLINE int conv_filter_bytes(conv_shape s) { return s.w.kernel_y * s.w.kernel_x * s.depth; }

INLINE conv_filters conv_filters_from(conv_filters f, int channel, conv_shape s) {
    return (conv_filters){f.weights + channel * conv_filter_bytes(s), f.biases + channel, f.shifts + channel,
                          f.weight_offsets + channel, f.multipliers + channel};
}

#if USE_HVX
#define FOR_EACH_PIXEL(p, t) UNROLLED for (int p = 0; p < CONV_MOST_PIXELS; ++p) if (p < (t).pixels)
#define FOR_EACH_SUM(v, t) UNROLLED for (int v = 0; v < CONV_MOST_VECTORS; ++v) if (v * CONV_LANES < (t).channels)

/* One load of activations for each pixel, against the weights that go with it. */
INLINE void conv_accumulate(vector sums[][CONV_MOST_VECTORS], const vector *filter, const int8_t *bytes,
                            conv_tile_shape t, conv_shape s) {
    const int next_block = CONV_BLOCK * conv_filter_bytes(s) / VECTOR_BYTES;
    FOR_EACH_PIXEL(p, t) {
        const uint64_t group = conv_load(bytes + p * s.w.stride_x * s.depth, s);
        FOR_EACH_SUM(v, t) sums[p][v] = HVX(vrmpybus_acc)(sums[p][v], filter[v / 2 * next_block + v % 2], (int32_t)group);
        if (conv_groups(s) == 1) continue;
        FOR_EACH_SUM(v, t) sums[p][v] = HVX(vrmpybus_acc)(sums[p][v], filter[v / 2 * next_block + v % 2 + 2], (int32_t)(group >> 32));
    }
}

/* One block of a pixel's sums, scaled. */
INLINE vector conv_halves(const vector sums[], int block, conv_filters f, conv_tile_shape t, conv_shape s) {
    const vector *amounts = (const vector *)f.shifts + 2 * block;
    const vector low = HVX(vasrwv)(sums[2 * block], amounts[0]);
    const vector high = t.channels > block * CONV_BLOCK + CONV_LANES ? HVX(vasrwv)(sums[2 * block + 1], amounts[1]) : low;
    return scale_halves(HVX(vpackwh_sat)(high, low), ((const vector *)f.multipliers)[block], s.grid);
}

/* A tile whose channels don't fill a vector spills into outputs that are written later, if there is `room`. */
INLINE void conv_store(vector sums[][CONV_MOST_VECTORS], conv_filters f, int8_t *out, int room, conv_tile_shape t, conv_shape s) {
    if (s.raw) {
        FOR_EACH_PIXEL(p, t) FOR_EACH_SUM(v, t) {
            int8_t *to = out + 4 * p * s.out_channels;
            store_before(to + v * VECTOR_BYTES, sums[p][v], to + 4 * t.channels);
        }
        return;
    }
    vector bytes[CONV_MOST_PIXELS];
    FOR_EACH_PIXEL(p, t) {
        const vector first = conv_halves(sums[p], 0, f, t, s);
        bytes[p] = HVX(vdealb)(interleave_bytes(first, t.channels > CONV_BLOCK ? conv_halves(sums[p], 1, f, t, s) : first, s.grid));
    }
    if (s.tile.channels == CONV_BLOCK && s.aligned) { /* One half of an aligned vector, and both hold the bytes. */
        FOR_EACH_PIXEL(p, t) {
            const int first = (int)((uintptr_t)(out + p % 2 * (s.out_channels % VECTOR_BYTES)) % VECTOR_BYTES);
            store_between((uintptr_t)(out + p * s.out_channels), bytes[p], first, first + CONV_BLOCK);
        }
    } else if (s.tile.channels == CONV_BLOCK) {
        FOR_EACH_PIXEL(p, t) store_first(out + p * s.out_channels, bytes[p], CONV_BLOCK);
    } else if (t.channels == VECTOR_BYTES || __builtin_expect(room >= (t.pixels - 1) * s.out_channels + VECTOR_BYTES, 1)) {
        FOR_EACH_PIXEL(p, t) store(out + p * s.out_channels, bytes[p]);
    } else {
        FOR_EACH_PIXEL(p, t) store_near_the_end(out + p * s.out_channels, bytes[p], t.channels);
    }
}
#endif

/* The output has `room` more bytes. */
INLINE void conv_tile(const int8_t *restrict corner, conv_filters f, const int32_t *restrict offsets, int8_t *restrict out,
                      int room, conv_tile_shape t, conv_shape s) {
#if USE_HVX
    const vector *filter = (const vector *)f.weights;
    const vector *start = (const vector *)f.biases, *factors = (const vector *)f.weight_offsets;
    vector sums[CONV_MOST_PIXELS][CONV_MOST_VECTORS];
    FOR_EACH_PIXEL(p, t) {
        const vector offset = HVX(lvsplatw)(offsets[p]);
        FOR_EACH_SUM(v, t) sums[p][v] = HVX(vsubw)(start[v], s.weight_offset < 0 ? HVX(vmpyiewuh)(offset, factors[v]) : offset);
    }
#pragma clang loop unroll(disable)
    for (int run = 0; run < s.w.kernel_y * conv_runs(s); ++run) {
        const int8_t *bytes = conv_run(corner, run, s);
        const int groups = conv_groups(s);
        /* Unrolled, the next weights load while these multiply. A short run unrolled whole would spill registers. */
        if (conv_run_bytes(s) > 32 * groups) {
#pragma clang loop unroll_count(8)
            for (int i = 0; i < conv_run_bytes(s); i += 4 * groups, filter += 2 * groups) conv_accumulate(sums, filter, bytes + i, t, s);
        } else {
#pragma clang loop unroll_count(4)
            for (int i = 0; i < conv_run_bytes(s); i += 4 * groups, filter += 2 * groups) conv_accumulate(sums, filter, bytes + i, t, s);
        }
    }
    conv_store(sums, f, out, room, t, s);
#else
    (void)room;
    for (int p = 0; p < t.pixels; ++p) {
        for (int first = 0; first < t.channels; first += CONV_BLOCK) {
            const conv_filters block = conv_filters_from(f, first, s);
            const uint8_t *filter = block.weights;
            int32_t sums[CONV_BLOCK];
            for (int lane = 0; lane < CONV_BLOCK; ++lane)
                sums[lane] = subtract_i32(block.biases[lane], multiply_i32(offsets[p], s.weight_offset < 0 ? block.weight_offsets[lane] : 1));
            for (int run = 0; run < s.w.kernel_y * conv_runs(s); ++run) {
                const int8_t *x = conv_run(corner + p * s.w.stride_x * s.depth, run, s);
                for (int i = 0; i < conv_run_bytes(s); i += 4, x += 4)
                    for (int lane = 0; lane < CONV_BLOCK; ++lane, filter += 4)
                        sums[lane] = add_i32(sums[lane], x[0] * filter[0] + x[1] * filter[1] + x[2] * filter[2] + x[3] * filter[3]);
            }
            for (int lane = 0; lane < minimum_i32(CONV_BLOCK, t.channels - first); ++lane) {
                const int at = p * s.out_channels + first + lane;
                if (s.raw) ((int32_t *)out)[at] = sums[lane];
                else out[at] = requantize(sums[lane], block.shifts[lane], block.multipliers[lane], s.grid);
            }
        }
    }
#endif
}

/* A tile's channels, from `first` on, in the band that starts at the output row `top`. */
INLINE void conv_band(const int8_t *restrict in, conv_filters f, const int32_t *restrict offsets, int8_t *restrict out, int top,
                      int first, conv_tile_shape t, conv_shape s) {
    const window w = s.w;
    const int item = s.raw ? 4 : 1, size = w.out_height * w.out_width * s.out_channels * item;
    f = conv_filters_from(f, first, s);
    for (int y = top; y < minimum_i32(top + s.band, w.out_height); ++y, offsets += w.out_width) {
#if USE_HVX
#pragma clang loop unroll(disable)
#endif
        for (int start = 0; start < w.out_width; start += t.pixels) {
            const int x = start_within_row(start, t.pixels, w);
            const int at = ((y * w.out_width + x) * s.out_channels + first) * item;
            conv_tile(in + y * w.stride_y * conv_row_bytes(s) + x * w.stride_x * s.depth, f, offsets + x, out + at, size - at, t, s);
        }
    }
}

INLINE void conv(const int8_t *in, const uint8_t *restrict weights, const int32_t *restrict biases,
                 const int32_t *restrict shifts, const int16_t *restrict multipliers, const int32_t *restrict weight_offsets,
                 const int32_t *zeros, void *restrict out, uint8_t *scratch, conv_shape s) {
    s.input_zero = zeros[0], s.grid.zero = zeros[1]; /* As data, so that layers of one shape share their code. */
    if (s.staged) {
        stage_image((int8_t *)scratch, in, s.w, s.depth, s.input_zero);
        in = (const int8_t *)scratch;
    }
    const conv_filters f = {weights, biases, shifts, weight_offsets, multipliers};
    const int whole = s.out_channels - s.rest.channels;
    int32_t *offsets = (int32_t *)(scratch + s.sums_at), *columns = (int32_t *)(scratch + s.columns_at);
    for (int top = 0; top < s.w.out_height; top += s.band) {
        for (int y = 0; y < minimum_i32(s.band, s.w.out_height - top); ++y)
            conv_offsets(in + (top + y) * s.w.stride_y * conv_row_bytes(s), offsets + y * s.w.out_width, columns, s);
        if (s.rest.channels) conv_band(in, f, offsets, out, top, whole, s.rest, s); /* First, since it spills. */
        for (int first = 0; first < whole; first += s.tile.channels) conv_band(in, f, offsets, out, top, first, s.tile, s);
    }
}
