/* Locates a convolution's windows in its input, and computes the sum of each window. */
#include "scaling.h"
#include "window.h"

/* The outputs that share each load of weights and of activations. */
typedef struct {
    int channels, pixels;
} conv_tile_shape;

typedef struct {
    window w;
    output_grid grid;
    int out_channels;
    int in_pitch, out_pitch; /* The channels of all groups. A call computes one group. */
    int weight_offset;       /* 128 plus the weights' zero point, or -1 if `weight_offsets` has one per channel. */
    int depth;               /* Input channels, rounded up to a multiple of 4. */
    int staged;              /* Whether each band's input is first copied to scratch, for padding or for alignment. */
    int together;            /* Pixels per vector, as in a `patch`. */
    int aligned;             /* Whether the output starts on a vector boundary. */
    conv_tile_shape tile, rest; /* `rest` has the channels that are left over, if any are. */
    int band;        /* The output rows that go through all weights together, so that their input stays in the cache. */
    int by_channels; /* Threads split the channel tiles instead of the rows. */
    int offsets_at, columns_at; /* The scratch offsets of the window sums and of the column sums. */
    int offset_pitch;           /* From one window's sum to the next, as in `conv_sums_shape`. */
    int raw;                    /* The output is the int32 accumulator. */
} conv_shape;

/* A window is read as runs of neighbouring bytes: one for each of its rows, unless it is dilated. */
INLINE int conv_runs(conv_shape s) { return s.w.dilation_x == 1 ? 1 : s.w.kernel_x; }
INLINE int conv_run_bytes(conv_shape s) { return s.depth * s.w.kernel_x / conv_runs(s); }
INLINE int conv_row_bytes(conv_shape s) { return (s.staged ? columns_seen(s.w.out_width, s.w) : s.w.width) * s.depth; }

/* An image of a single row is cut into bands along that row. "Lines" then means its pixels. */
INLINE int conv_is_flat(conv_shape s) { return s.w.out_height == 1 && s.w.kernel_y == 1; }
INLINE int conv_lines(conv_shape s) { return conv_is_flat(s) ? s.w.out_width : s.w.out_height; }
INLINE int conv_fewest_lines(conv_shape s) { return conv_is_flat(s) ? maximum_i32(s.tile.pixels, s.rest.pixels) : 1; }

INLINE const int8_t *conv_run(const int8_t *corner, int run, conv_shape s) {
    return corner + run / conv_runs(s) * s.w.dilation_y * conv_row_bytes(s) + run % conv_runs(s) * s.w.dilation_x * s.depth;
}

/* Returns how many groups of four activations one load brings. */
INLINE int conv_groups(conv_shape s) {
    const int is_even = s.w.stride_x * s.depth % 8 == 0 && conv_run_bytes(s) % 8 == 0 && conv_row_bytes(s) % 8 == 0;
    return is_even ? 2 : 1;
}

INLINE uint64_t conv_load(const int8_t *bytes, conv_shape s) {
    return conv_groups(s) == 2 ? *(const eight_bytes *)bytes : *(const four_bytes *)bytes;
}

/* Windows in rows of bytes. All distances are in bytes, and multiples of 4. */
typedef struct {
    int rows, row_step, pixels, pixel_step; /* The grid of windows. */
    int taps, tap_step;                     /* The rows of one window. */
    int runs, run_step, run_bytes;          /* The contiguous runs in one row of a window. */
    int factor;
    int pitch; /* Words between sums. Above 1 it is the pixel step: narrow windows are summed at every word. */
} conv_sums_shape;

#define CONV_SUMS_TOGETHER 8

#if USE_HVX
/* Adds adjacent pieces of `bytes` bytes within each of two vectors, and interleaves the two vectors' sums. */
INLINE vector add_neighbours(vector a, vector b, int bytes) {
    const vector_pair pair = HVX(vshuffvdd)(b, a, bytes);
    return HVX(vaddw)(HVX(lo)(pair), HVX(hi)(pair));
}

/* Returns the sums of eight vectors in the first eight lanes. */
INLINE vector add_across_eight(const vector v[]) {
    const vector low = add_neighbours(add_neighbours(v[0], v[1], 4), add_neighbours(v[2], v[3], 4), 8);
    const vector high = add_neighbours(add_neighbours(v[4], v[5], 4), add_neighbours(v[6], v[7], 4), 8);
    vector sums = add_neighbours(low, high, 16);
    sums = HVX(vaddw)(sums, HVX(vror)(sums, 64));
    return HVX(vaddw)(sums, HVX(vror)(sums, 32));
}

/* Each word of `columns` sums four bytes of each row of the windows. */
INLINE void conv_column_sums(const int8_t *restrict row, vector *restrict columns, int bytes, int taps, conv_sums_shape s) {
    const vector factor = HVX(lvsplatb)(s.factor);
    const int8_t *last = row + (bytes - 1) / VECTOR_BYTES * VECTOR_BYTES;
#pragma clang loop unroll(disable)
    for (const int8_t *at = row; at < last; at += VECTOR_BYTES) {
        vector sums = HVX(vrmpybusv)(factor, load(at));
        for (int tap = 1; tap < taps; ++tap) sums = HVX(vrmpybusv_acc)(sums, factor, load(at + tap * s.tap_step));
        *columns++ = sums;
    }
    vector sums = HVX(vd0)();
#pragma clang loop unroll(disable)
    for (int tap = 0; tap < taps; ++tap)
        sums = HVX(vrmpybusv_acc)(sums, factor, load_within(last + tap * s.tap_step, row + tap * s.tap_step + bytes));
    *columns = sums;
}

/* Adds each word to the next `words` - 1, for two vectors at a time. */
INLINE void conv_sliding_sums(const int8_t *restrict columns, int8_t *restrict sums, int bytes, int words) {
#pragma clang loop unroll(disable)
    for (int at = 0; at < bytes; at += 2 * VECTOR_BYTES) {
        const vector *in = (const vector *)(columns + at), a = in[0], b = in[1], c = in[2];
        vector first = a, second = b;
#pragma clang loop unroll(disable)
        for (int by = 4; by < 4 * words; by += 4)
            first = HVX(vaddw)(first, HVX(valignb)(b, a, by)), second = HVX(vaddw)(second, HVX(valignb)(c, b, by));
        store(sums + at, first), store(sums + at + VECTOR_BYTES, second);
    }
}
#endif

/* Computes each window's sum times the factor. It over-reads `columns` by up to seven windows and three vectors. */
static __attribute__((noinline, unused)) void conv_window_sums(const int8_t *restrict in, int32_t *restrict offsets,
                                                               int8_t *restrict columns, const conv_sums_shape *shape) {
    const conv_sums_shape s = *shape;
    for (int y = 0; y < s.rows; ++y, in += s.row_step, offsets += s.pixels * s.pitch) {
#if USE_HVX
        const int bytes = (s.pixels - 1) * s.pixel_step + (s.runs - 1) * s.run_step + s.run_bytes;
        if (s.taps == 1) conv_column_sums(in, (vector *)columns, bytes, 1, s);
        else if (s.taps == 3) conv_column_sums(in, (vector *)columns, bytes, 3, s);
        else if (s.taps == 7) conv_column_sums(in, (vector *)columns, bytes, 7, s);
        else conv_column_sums(in, (vector *)columns, bytes, s.taps, s);
        if (4 * s.pitch == s.pixel_step && s.runs == 1 && s.run_bytes <= VECTOR_BYTES) {
            conv_sliding_sums(columns, (int8_t *)offsets, (s.pixels - 1) * s.pixel_step + 4, s.run_bytes / 4);
            continue;
        }
        const int last = (s.run_bytes - 1) / VECTOR_BYTES * VECTOR_BYTES;
        const vector wanted = first_bytes(s.run_bytes - last);
        const int8_t *group = columns;
        for (int x = 0; x < s.pixels; x += CONV_SUMS_TOGETHER, group += CONV_SUMS_TOGETHER * s.pixel_step) {
            vector sums[CONV_SUMS_TOGETHER];
#define FOR_EACH_WINDOW(p) UNROLLED for (int p = 0; p < CONV_SUMS_TOGETHER; ++p)
            FOR_EACH_WINDOW(p) sums[p] = load(group + p * s.pixel_step + last) & wanted;
            if (last || s.runs > 1) {
                for (int run = 0; run < s.runs; ++run) {
                    const int8_t *at = group + run * s.run_step;
                    if (run) FOR_EACH_WINDOW(p) sums[p] = HVX(vaddw)(sums[p], load(at + p * s.pixel_step + last) & wanted);
#pragma clang loop unroll(disable)
                    for (int i = 0; i < last; i += VECTOR_BYTES) FOR_EACH_WINDOW(p) sums[p] = HVX(vaddw)(sums[p], load(at + p * s.pixel_step + i));
                }
            }
            store(offsets + x, add_across_eight(sums));
        }
#else
        (void)columns;
        for (int x = 0; x < s.pixels; ++x) {
            int32_t sum = 0;
            for (int tap = 0; tap < s.taps; ++tap)
                for (int run = 0; run < s.runs; ++run)
                    for (int i = 0; i < s.run_bytes; ++i) sum += in[x * s.pixel_step + tap * s.tap_step + run * s.run_step + i];
            offsets[x * s.pitch] = multiply_i32(sum, s.factor);
        }
#endif
    }
}
