/* Convolution, and with a 1x1 window, the matrix product.
 *
 * vrmpy multiplies 32 lanes of four unsigned bytes by four signed bytes from a scalar register, twice a packet.
 * So the weights are the vectors, stored with an offset of 128, and the activations are the scalars. The offset is
 * removed by subtracting a multiple of each window's sum.
 *
 * weights: [block of 64 outputs][kernel y][kernel x][depth / 4][64][4]
 * biases, multipliers, downs, weight_offsets: [block][64]
 */
#include "conv_windows.h"

#define CONV_BLOCK 64
#define CONV_LANES 32
#define CONV_MOST_PIXELS 8
#define CONV_MOST_VECTORS 4 /* Accumulator vectors per pixel. */

/* The per-output-channel data, starting at some channel. */
typedef struct {
    const uint8_t *weights;
    const int32_t *biases, *multipliers, *downs, *weight_offsets;
} conv_filters;

INLINE int conv_filter_bytes(conv_shape s) { return s.w.kernel_y * s.w.kernel_x * s.depth; }

INLINE conv_filters conv_filters_from(conv_filters f, int channel, conv_shape s) {
    return (conv_filters){f.weights + channel * conv_filter_bytes(s), f.biases + channel, f.multipliers + channel,
                          f.downs + channel, f.weight_offsets + channel};
}

#if USE_HVX
#define FOR_EACH_PIXEL(p, t) UNROLLED for (int p = 0; p < CONV_MOST_PIXELS; ++p) if (p < (t).pixels)
#define FOR_EACH_SUM(v, t) UNROLLED for (int v = 0; v < CONV_MOST_VECTORS; ++v) if (v * CONV_LANES < (t).channels)

/* Multiplies one load of activations per pixel by the matching weights. */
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

/* Stores a tile whose outputs are contiguous, packing four accumulator vectors per store across pixels. */
INLINE void conv_store_run(vector sums[][CONV_MOST_VECTORS], int8_t *out, conv_tile_shape t, conv_shape s) {
    const int each = t.channels / CONV_LANES, total = t.pixels * each;
    UNROLLED for (int first = 0; first < CONV_MOST_PIXELS * CONV_MOST_VECTORS; first += 4) {
        if (first >= total) continue;
        const int count = minimum_i32(total - first, 4);
        vector words[4];
        UNROLLED for (int i = 0; i < 4; ++i) if (i < count) words[i] = sums[(first + i) / each][(first + i) % each];
        if (count == 4) store(out + first * CONV_LANES, pack_bytes(words, 4, s.grid));
        else store_first(out + first * CONV_LANES, pack_bytes(words, count, s.grid), count * CONV_LANES);
    }
}

/* Requantizes and stores a tile. If there is `room`, a partial vector overruns into outputs that are written later. */
INLINE void conv_store(vector sums[][CONV_MOST_VECTORS], conv_filters f, int8_t *out, int room, conv_tile_shape t, conv_shape s) {
    if (s.raw) {
        FOR_EACH_PIXEL(p, t) FOR_EACH_SUM(v, t) {
            int8_t *to = out + 4 * p * s.out_pitch;
            if (s.aligned && s.out_pitch % CONV_LANES == 0 && s.out_channels % CONV_LANES == 0) ((vector *)to)[v] = sums[p][v];
            else store_before(to + v * VECTOR_BYTES, sums[p][v], to + 4 * t.channels);
        }
        return;
    }
    const vector *multipliers = (const vector *)f.multipliers, *downs = (const vector *)f.downs;
    FOR_EACH_SUM(v, t) FOR_EACH_PIXEL(p, t) sums[p][v] = scale_sums(sums[p][v], multipliers[v], downs[v], s.grid);
    if (t.channels == s.out_pitch && t.channels % CONV_LANES == 0) {
        conv_store_run(sums, out, t, s);
        return;
    }
    vector bytes[CONV_MOST_PIXELS];
    FOR_EACH_PIXEL(p, t) bytes[p] = pack_bytes(sums[p], (t.channels + CONV_LANES - 1) / CONV_LANES, s.grid);
    if (s.tile.channels == CONV_BLOCK && s.aligned) { /* Stores either half of an aligned vector. */
        FOR_EACH_PIXEL(p, t) {
            const int first = (int)((uintptr_t)(out + p % 2 * (s.out_pitch % VECTOR_BYTES)) % VECTOR_BYTES);
            store_between((uintptr_t)(out + p * s.out_pitch), bytes[p], first, first + CONV_BLOCK);
        }
    } else if (t.channels < VECTOR_BYTES && (s.tile.channels == CONV_BLOCK || s.out_pitch != s.out_channels)) {
        FOR_EACH_PIXEL(p, t) store_first(out + p * s.out_pitch, bytes[p], t.channels);
    } else if (t.channels == VECTOR_BYTES || __builtin_expect(room >= (t.pixels - 1) * s.out_pitch + VECTOR_BYTES, 1)) {
        FOR_EACH_PIXEL(p, t) store(out + p * s.out_pitch, bytes[p]);
    } else {
        FOR_EACH_PIXEL(p, t) store_near_the_end(out + p * s.out_pitch, bytes[p], t.channels);
    }
}
#endif

/* Computes one tile. `room` is the number of output bytes from `out` on. */
INLINE void conv_tile(const int8_t *restrict corner, conv_filters f, const int32_t *restrict offsets, int8_t *restrict out,
                      int room, conv_tile_shape t, conv_shape s) {
#if USE_HVX
    const vector *filter = (const vector *)f.weights;
    const vector *start = (const vector *)f.biases, *factors = (const vector *)f.weight_offsets;
    vector sums[CONV_MOST_PIXELS][CONV_MOST_VECTORS];
    FOR_EACH_PIXEL(p, t) {
        const vector offset = HVX(lvsplatw)(offsets[p * s.offset_pitch]);
        FOR_EACH_SUM(v, t) sums[p][v] = HVX(vsubw)(start[v], s.weight_offset < 0 ? HVX(vmpyiewuh)(offset, factors[v]) : offset);
    }
#pragma clang loop unroll(disable)
    for (int run = 0; run < s.w.kernel_y * conv_runs(s); ++run) {
        const int8_t *bytes = conv_run(corner, run, s);
        const int groups = conv_groups(s);
        /* Unrolled, the next weights load while these multiply. */
#pragma clang loop unroll_count(8) pipeline(disable)
        for (int i = 0; i < conv_run_bytes(s); i += 4 * groups, filter += 2 * groups) conv_accumulate(sums, filter, bytes + i, t, s);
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
                sums[lane] = subtract_i32(block.biases[lane], multiply_i32(offsets[p * s.offset_pitch], s.weight_offset < 0 ? block.weight_offsets[lane] : 1));
            for (int run = 0; run < s.w.kernel_y * conv_runs(s); ++run) {
                const int8_t *x = conv_run(corner + p * s.w.stride_x * s.depth, run, s);
                for (int i = 0; i < conv_run_bytes(s); i += 4, x += 4)
                    for (int lane = 0; lane < CONV_BLOCK; ++lane, filter += 4)
                        sums[lane] = add_i32(sums[lane], x[0] * filter[0] + x[1] * filter[1] + x[2] * filter[2] + x[3] * filter[3]);
            }
            for (int lane = 0; lane < minimum_i32(CONV_BLOCK, t.channels - first); ++lane) {
                const int at = p * s.out_pitch + first + lane;
                if (s.raw) ((int32_t *)out)[at] = sums[lane];
                else out[at] = requantize(sums[lane], block.multipliers[lane], block.downs[lane], s.grid);
            }
        }
    }
#endif
}

/* Computes a tile's channels, starting at `first`, for a band of outputs. The pointers are to the band's start. */
INLINE void conv_band(const int8_t *restrict in, conv_filters f, const int32_t *restrict offsets, int8_t *restrict out, int rows,
                      int width, int first, conv_tile_shape t, conv_shape s) {
    const int item = s.raw ? 4 : 1, size = rows * width * s.out_pitch * item;
    f = conv_filters_from(f, first, s);
    for (int y = 0; y < rows; ++y, offsets += width * s.offset_pitch) {
#if USE_HVX
#pragma clang loop unroll(disable)
#endif
        for (int start = 0; start < width; start += t.pixels) {
            /* The last tile steps back to end with the row, and writes some outputs again. */
            const int x = conv_is_flat(s) || width % t.pixels ? minimum_i32(start, width - t.pixels) : start;
            const int at = ((y * width + x) * s.out_pitch + first) * item;
            conv_tile(in + y * s.w.stride_y * conv_row_bytes(s) + x * s.w.stride_x * s.depth, f, offsets + x * s.offset_pitch, out + at, size - at, t, s);
        }
    }
}

/* `zeros` holds the input's and the output's zero points. They are data, so that layers of one shape share code. */
INLINE void conv(const int8_t *in, const uint8_t *restrict weights, const int32_t *restrict biases,
                 const int32_t *restrict multipliers, const int32_t *restrict downs, const int32_t *restrict weight_offsets,
                 const int32_t *zeros, const int8_t *places, void *restrict out, uint8_t *scratch, share part, conv_shape s) {
    s.grid.zero = zeros[1];
    const window w = s.w;
    const conv_filters f = {weights, biases, multipliers, downs, weight_offsets};
    const int whole = s.out_channels - s.rest.channels, is_flat = conv_is_flat(s);
    const range lines = s.by_channels ? (range){0, conv_lines(s)} : range_of_part(conv_lines(s), conv_fewest_lines(s), part);
    const range channels = s.by_channels ? range_of_part(whole, s.tile.channels, part) : (range){0, whole};
    int32_t *offsets = (int32_t *)(scratch + s.offsets_at);
    for (int line = lines.first, next; line < lines.end; line = next) {
        next = lines.end - line < s.band + conv_fewest_lines(s) ? lines.end : line + s.band;
        const int y = is_flat ? 0 : line, rows = is_flat ? 1 : next - line;
        const int x = is_flat ? line : 0, width = is_flat ? next - line : w.out_width;
        const int top = y * w.stride_y - w.top, left = x * w.stride_x - w.left;
        if (s.staged)
            stage((int8_t *)scratch, &(patch){in, w.height, w.width, w.channels, s.in_pitch, top, left, rows_seen(rows, w),
                                              columns_seen(width, w), zeros[0], s.depth, places, s.together});
        const int8_t *band = s.staged ? (const int8_t *)scratch : in + (top * w.width + left) * s.depth;
        conv_window_sums(band, offsets, (int8_t *)scratch + s.columns_at,
                         &(conv_sums_shape){rows, w.stride_y * conv_row_bytes(s), width, w.stride_x * s.depth, w.kernel_y,
                                            w.dilation_y * conv_row_bytes(s), conv_runs(s), w.dilation_x * s.depth,
                                            conv_run_bytes(s), abs_i32(s.weight_offset), s.offset_pitch});
        if (s.band < conv_lines(s)) {
            const int after = minimum_i32(next + s.band, lines.end);
            if (!is_flat) prefetch_rows(in, next, after, s.in_pitch, w);
            else prefetch_rows(in, next, after, s.in_pitch, row_as_column(w));
        }
        int8_t *to = (int8_t *)out + (y * w.out_width + x) * s.out_pitch * (s.raw ? 4 : 1);
        /* First, as it overruns. */
        if (s.rest.channels) conv_band(band, f, offsets, to, rows, width, whole, s.rest, s);
        for (int first = channels.first; first < channels.end; first += s.tile.channels)
            conv_band(band, f, offsets, to, rows, width, first, s.tile, s);
    }
}
