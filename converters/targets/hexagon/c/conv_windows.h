/* Where a convolution's windows lie in its input, and what each of them sums to. */
#include "window.h"

/* The outputs that share each load of weights and of activations. */
typedef struct {
    int channels, pixels;
} conv_tile_shape;

typedef struct {
    window w;
    output_grid grid;
    int out_channels, input_zero;
    int weight_offset; /* 128 plus the weights' zero point; or -1, and `weight_offsets` has one for each channel. */
    int depth;    /* Input channels, rounded up to a multiple of 4. */
    int staged;   /* Whether the input is first copied to scratch, for padding or for alignment. */
    int aligned;  /* Whether the output starts on a vector boundary. */
    conv_tile_shape tile, rest; /* `rest` has the channels that are left over, if any are. */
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
    const int pixels = maximum_i32(s.tile.pixels, s.rest.pixels);
    const int together = is_short && s.w.out_width % pixels == 0 ? pixels : 1;
#if USE_HVX
#pragma clang loop unroll(disable)
#endif
    for (int x = 0; x < s.w.out_width; x += together)
        for (int i = x; i < x + together; ++i)
            offsets[i] = multiply_i32(abs_i32(s.weight_offset), conv_window_sum(row + i * s.w.stride_x * s.depth, conv_run_bytes(s), s));
}
