/* Convolution, and with a 1x1 window, the matrix product.
 *
 * vrmpy multiplies 32 lanes of four unsigned bytes by four signed bytes from a scalar register, twice a packet.
 * So the weights are the vectors, stored 128 higher, and the activations are the scalars. That offset comes back
 * out as a multiple of each window's sum.
 *
 * weights: [block of 64 outputs][kernel y][kernel x][depth / 4][even, odd outputs][32][4]
 * biases, shifts, weight_offsets: [block][even, odd][32]      multipliers: [block][64]
 */
#include "window.h"

#define CONV_BLOCK 64
#define CONV_MOST_PIXELS 8

typedef struct {
    window w;
    output_grid grid;
    int out_channels, input_zero;
    int weight_offset; /* 128 plus the weights' zero point; or -1, and `weight_offsets` has one for each channel. */
    int depth;    /* Input channels, rounded up to a multiple of 4. */
    int staged;   /* Whether the input is first copied to scratch, for padding or for alignment. */
    int aligned;  /* Whether the output starts on a vector boundary. */
    int pixels;   /* How many outputs of a row share each load of weights. */
    int band;     /* How many output rows meet all the weights before the next: their input stays in the cache. */
    int sums_at;  /* Where in scratch the windows' sums go. */
    int columns_at; /* Where the sums of their columns go, if neighbours share those; otherwise 0. */
    int raw;      /* The output is the int32 sums themselves. */
} conv_shape;

typedef uint64_t eight_bytes __attribute__((may_alias));
typedef uint32_t four_bytes __attribute__((may_alias));

/* A window is read as runs of neighbouring bytes: one for each of its rows, unless it is dilated. */
INLINE int conv_runs(conv_shape s) { return s.w.dilation_x == 1 ? 1 : s.w.kernel_x; }
INLINE int conv_run_bytes(conv_shape s) { return s.depth * s.w.kernel_x / conv_runs(s); }
INLINE int conv_row_bytes(conv_shape s) { return (s.staged ? padded_width(s.w) : s.w.width) * s.depth; }

INLINE const int8_t *conv_run(const int8_t *corner, int run, conv_shape s) {
    return corner + run / conv_runs(s) * s.w.dilation_y * conv_row_bytes(s) + run % conv_runs(s) * s.w.dilation_x * s.depth;
}

/* How many groups of four activations one load brings. */
INLINE int conv_groups(conv_shape s) { return s.depth % 8 ? 1 : 2; }

INLINE uint64_t conv_load(const int8_t *bytes, conv_shape s) {
    return conv_groups(s) == 2 ? *(const eight_bytes *)bytes : *(const four_bytes *)bytes;
}

/* Of the first `bytes` of each run. */
INLINE int32_t conv_window_sum(const int8_t *corner, int bytes, conv_shape s) {
#if USE_HVX
    int64_t sum = 0, other = 0;
    for (int run = 0; run < s.w.kernel_y * conv_runs(s); ++run) {
#pragma clang loop unroll_count(32)
        for (int i = 0; i < bytes; i += 4 * conv_groups(s)) {
            sum = __builtin_HEXAGON_M5_vrmacbsu(sum, (int64_t)conv_load(conv_run(corner, run, s) + i, s), 0x0101010101010101);
            const int64_t next = other; /* Two chains take turns, so that two fit in a packet. */
            other = sum, sum = next;
        }
    }
    const int64_t both = __builtin_HEXAGON_A2_vaddw(sum, other);
    return (int32_t)both + (int32_t)(both >> 32);
#else
    int32_t sum = 0;
    for (int run = 0; run < s.w.kernel_y * conv_runs(s); ++run)
        for (int i = 0; i < bytes; ++i) sum += conv_run(corner, run, s)[i];
    return sum;
#endif
}

INLINE void conv_column_sums(const int8_t *restrict row, int32_t *restrict columns, conv_shape s) {
#if USE_HVX
    if (s.depth == 4 && s.staged) { /* A lane is a pixel. The last loads reach into what follows in scratch. */
        for (int x = 0; x < padded_width(s.w); x += 32) {
            vector sums = HVX(vd0)();
            for (int y = 0; y < s.w.kernel_y; ++y)
                sums = HVX(vrmpybv_acc)(sums, load(conv_run(row + 4 * x, y, s)), HVX(lvsplatb)(1));
            *(vector *)(columns + x) = sums;
        }
        return;
    }
#pragma clang loop unroll(disable)
#endif
    for (int x = 0; x < padded_width(s.w); ++x) columns[x] = conv_window_sum(row + x * s.depth, s.depth, s);
}

/* What the weights' offset adds to each output of a row. Short sums go a tile at a time, to fill the packets. */
INLINE void conv_offsets(const int8_t *restrict row, int32_t *restrict offsets, int32_t *restrict columns, conv_shape s) {
    if (s.columns_at) {
        conv_column_sums(row, columns, s);
        for (int x = 0; x < s.w.out_width; ++x) {
            int32_t sum = 0;
            for (int k = 0; k < s.w.kernel_x; ++k) sum += columns[x * s.w.stride_x + k];
            offsets[x] = multiply_i32(abs_i32(s.weight_offset), sum);
        }
        return;
    }
    const int is_short = s.w.kernel_y * s.w.kernel_x * s.depth <= 256;
    const int together = is_short && s.w.out_width % s.pixels == 0 ? s.pixels : 1;
    for (int x = 0; x < s.w.out_width; x += together)
        for (int i = x; i < x + together; ++i)
            offsets[i] = multiply_i32(abs_i32(s.weight_offset), conv_window_sum(row + i * s.w.stride_x * s.depth, conv_run_bytes(s), s));
}

#if USE_HVX
/* One load of activations for each pixel, against the weights that go with it. */
INLINE void conv_accumulate(vector even[], vector odd[], const vector *filter, const int8_t *bytes, conv_shape s) {
    UNROLLED for (int p = 0; p < CONV_MOST_PIXELS; ++p) {
        if (p >= s.pixels) continue;
        const uint64_t group = conv_load(bytes + p * s.w.stride_x * s.depth, s);
        even[p] = HVX(vrmpybus_acc)(even[p], filter[0], (int32_t)group);
        odd[p] = HVX(vrmpybus_acc)(odd[p], filter[1], (int32_t)group);
        if (conv_groups(s) == 1) continue;
        even[p] = HVX(vrmpybus_acc)(even[p], filter[2], (int32_t)(group >> 32));
        odd[p] = HVX(vrmpybus_acc)(odd[p], filter[3], (int32_t)(group >> 32));
    }
}
#endif

/* `pixels` neighbouring outputs of one block, of which `count` channels exist. The output has `room` more bytes. */
INLINE void conv_tile(const int8_t *restrict corner, const uint8_t *restrict weights, const int32_t *restrict biases,
                      const int32_t *restrict shifts, const int16_t *restrict multipliers,
                      const int32_t *restrict weight_offsets, const int32_t *restrict offsets,
                      int8_t *restrict out, int room, int count, conv_shape s) {
#if USE_HVX
    const vector *filter = (const vector *)weights;
    vector even[CONV_MOST_PIXELS], odd[CONV_MOST_PIXELS];
    UNROLLED for (int p = 0; p < CONV_MOST_PIXELS; ++p) {
        const vector offset = HVX(lvsplatw)(p < s.pixels ? offsets[p] : 0);
        const vector *start = (const vector *)biases, *factors = (const vector *)weight_offsets;
        even[p] = HVX(vsubw)(start[0], s.weight_offset < 0 ? HVX(vmpyiewuh)(offset, factors[0]) : offset);
        odd[p] = HVX(vsubw)(start[1], s.weight_offset < 0 ? HVX(vmpyiewuh)(offset, factors[1]) : offset);
    }
#pragma clang loop unroll(disable)
    for (int run = 0; run < s.w.kernel_y * conv_runs(s); ++run) {
        const int8_t *bytes = conv_run(corner, run, s);
        const int groups = conv_groups(s);
        /* Unrolled, the next weights load while these multiply. A short run unrolled whole would spill registers. */
        if (conv_run_bytes(s) > 32 * groups) {
#pragma clang loop unroll_count(8)
            for (int i = 0; i < conv_run_bytes(s); i += 4 * groups, filter += 2 * groups) conv_accumulate(even, odd, filter, bytes + i, s);
        } else {
#pragma clang loop unroll_count(4)
            for (int i = 0; i < conv_run_bytes(s); i += 4 * groups, filter += 2 * groups) conv_accumulate(even, odd, filter, bytes + i, s);
        }
    }
    UNROLLED for (int p = 0; p < CONV_MOST_PIXELS; ++p) {
        if (p >= s.pixels) continue;
        if (s.raw) {
            const vector_pair sums = HVX(vshuffvdd)(odd[p], even[p], -4);
            int8_t *to = out + 4 * p * s.out_channels;
            store_before(to, HVX(lo)(sums), to + 4 * count);
            if (count > 32) store_before(to + VECTOR_BYTES, HVX(hi)(sums), to + 4 * count);
            continue;
        }
        const vector *amounts = (const vector *)shifts;
        const vector scaled = scale_sums(HVX(vasrwv)(even[p], amounts[0]), HVX(vasrwv)(odd[p], amounts[1]),
                                         *(const vector *)multipliers, s.grid);
        const vector whole = HVX(vasrh)(scaled, FRACTION_BITS);
        const vector twice = clamp_bytes(HVX(vpackhb_sat)(whole, whole), s.grid);
        int8_t *to = out + p * s.out_channels;
        if (s.aligned && s.out_channels % CONV_BLOCK == 0) { /* One half of an aligned vector, and both hold the bytes. */
            const int first = (int)((uintptr_t)(out + p % 2 * (s.out_channels % VECTOR_BYTES)) % VECTOR_BYTES);
            store_between((uintptr_t)to, twice, first, first + CONV_BLOCK);
        } else if (s.out_channels <= CONV_BLOCK && __builtin_expect(room >= s.pixels * s.out_channels + VECTOR_BYTES, 1)) {
            store(to, twice); /* What it spills, the next pixels overwrite. */
        } else {
            store_first(to, twice, count);
        }
    }
#else
    (void)room;
    for (int p = 0; p < s.pixels; ++p) {
        int32_t sums[CONV_BLOCK];
        const uint8_t *filter = weights;
        for (int lane = 0; lane < CONV_BLOCK; ++lane)
            sums[lane] = subtract_i32(biases[lane], multiply_i32(offsets[p], s.weight_offset < 0 ? weight_offsets[lane] : 1));
        for (int run = 0; run < s.w.kernel_y * conv_runs(s); ++run) {
            const int8_t *x = conv_run(corner + p * s.w.stride_x * s.depth, run, s);
            for (int i = 0; i < conv_run_bytes(s); i += 4, x += 4)
                for (int lane = 0; lane < CONV_BLOCK; ++lane, filter += 4)
                    sums[lane] = add_i32(sums[lane], x[0] * filter[0] + x[1] * filter[1] + x[2] * filter[2] + x[3] * filter[3]);
        }
        for (int channel = 0; channel < count; ++channel) {
            const int lane = channel % 2 * 32 + channel / 2;
            if (s.raw) ((int32_t *)out)[p * s.out_channels + channel] = sums[lane];
            else out[p * s.out_channels + channel] = requantize(sums[lane], shifts[lane], multipliers[channel], s.grid);
        }
    }
#endif
}

INLINE void conv(const int8_t *in, const uint8_t *weights, const int32_t *biases, const int32_t *shifts,
                 const int16_t *multipliers, const int32_t *weight_offsets, const int32_t *zeros, void *out,
                 uint8_t *scratch, conv_shape s) {
    s.input_zero = zeros[0], s.grid.zero = zeros[1]; /* As data, so that layers of one shape share their code. */
    const window w = s.w;
    if (s.staged) {
        stage_image((int8_t *)scratch, in, w, s.depth, s.input_zero);
        in = (const int8_t *)scratch;
    }
    const int next_row = w.stride_y * conv_row_bytes(s), next_pixel = w.stride_x * s.depth;
    const int item = s.raw ? 4 : 1, size = w.out_height * w.out_width * s.out_channels * item;
    int32_t *offsets = (int32_t *)(scratch + s.sums_at), *columns = (int32_t *)(scratch + s.columns_at);
    for (int top = 0; top < w.out_height; top += s.band) {
        const int rows = minimum_i32(s.band, w.out_height - top);
        for (int y = 0; y < rows; ++y) conv_offsets(in + (top + y) * next_row, offsets + y * w.out_width, columns, s);
        for (int first = 0; first < s.out_channels; first += CONV_BLOCK) {
            const uint8_t *filters = weights + first * w.kernel_y * w.kernel_x * s.depth;
            for (int y = 0; y < rows; ++y) {
#if USE_HVX
#pragma clang loop unroll(disable)
#endif
                for (int start = 0; start < w.out_width; start += s.pixels) {
                    /* The last tile steps back to end with the row, and writes some outputs again. */
                    const int x = w.out_width % s.pixels ? minimum_i32(start, w.out_width - s.pixels) : start;
                    const int at = (((top + y) * w.out_width + x) * s.out_channels + first) * item;
                    conv_tile(in + (top + y) * next_row + x * next_pixel, filters, biases + first, shifts + first,
                              multipliers + first, weight_offsets + first, offsets + y * w.out_width + x,
                              (int8_t *)out + at, size - at, minimum_i32(CONV_BLOCK, s.out_channels - first), s);
                }
            }
        }
    }
}
