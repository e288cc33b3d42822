/* Layer norm and RMS norm of 8- or 16-bit rows.
 *
 * It takes up to 32 rows at a time, and gives each a lane while it computes their statistics. The sums are exact. */
#include "shuffles.h"

typedef struct {
    int rows, length;
    int long_length;       /* If nonzero, the rows have this length, and are scaled in pieces of `length` with equal factors. */
    int in_item, out_item; /* In bytes. */
    int centers;           /* Nonzero for a layer norm. */
    int coarse;            /* Nonzero if 16 bits of each multiplier are enough. */
    int block;             /* The rows that are taken at a time. */
} norm_shape;

/* These are data, so that layers of one shape share their code. */
typedef struct {
    int32_t zero;    /* The input's zero point. */
    int32_t epsilon; /* The float32 bits of what is added to a row's sum of squares. */
    int32_t shift, low, high;
} norm_numbers;

/* A row becomes (x << shift) + center, times `root`. That has a length of 1, with 28 fractional bits. */
typedef struct {
    vector means, shifts, centers, roots;
} norm_statistics;

/* Computes 2^30 / sqrt(x / 2^29), for x from 2^29 to 2^31. A line is within 11%, and Newton's steps do the rest. */
INLINE vector reciprocal_root_of(vector x) {
    vector root = subtract_words(WORDS(1181116006), rounded_product(x, WORDS(697932186)));
    UNROLLED for (int step = 0; step < 3; ++step) {
        const vector one = rounded_product(rounded_product(x, root), root); /* With 27 fractional bits. */
        root = add_words(root, rounded_product(root, shifted_left(subtract_words(WORDS(1 << 27), one), 3)));
    }
    return root;
}

/* `total` is the sum of squares around the exact mean, with epsilon, as a float. The exact mean is `fractions` / 2^30
 * above the rounded one. */
INLINE void set_statistics(norm_statistics *found, vector total, vector fractions) {
    total = maximum_words(total, splat_float(0.25f)); /* Only a row of equal elements has less. */

    /* The total is mantissa * 4^half, with a mantissa from 1 to 4. */
    const vector exponent = subtract_words(shifted_right(total, 23), WORDS(127)), half = shifted_right(exponent, 1);
    const vector mantissa = add_words(and_words(total, WORDS((1 << 23) - 1)), WORDS(1 << 23));
    found->roots = reciprocal_root_of(shift_left_words(mantissa, add_words(and_words(exponent, WORDS(1)), WORDS(6))));
    found->shifts = subtract_words(WORDS(29), half);
    found->centers = negate_words(add_words(shift_left_words(found->means, found->shifts), shift_right_words(fractions, add_words(half, WORDS(1)))));
}

/* `squares` are the sums of squares modulo 2^32, and `uppers` the sums of their upper halves. `rests` are the sums of
 * x - mean, which are not zero because each mean is rounded. */
static __attribute__((noinline, unused)) void finish_statistics(norm_statistics *found, const vector *squares, const vector *uppers,
                                                                const vector *rests, int length, int32_t epsilon) {
    const vector lowers = subtract_words(*squares, shifted_left(*uppers, 16));
    const vector fractions = multiply_words(*rests, WORDS(((1 << 30) + length / 2) / length));
    const vector excess = multiply_floats(floats_of_words(rounded_product(shifted_left(*rests, 15), fractions)), splat_float(-0x1p-14f));
    const vector total = add_floats(multiply_floats(floats_of_words(*uppers), splat_float(65536.0f)), floats_of_words(lowers));
    set_statistics(found, add_floats(add_floats(total, excess), WORDS(epsilon)), fractions);
}

/* Rows are taken in fours. These address 32 words of row `i` of such a group. */
INLINE int starts_aligned(int i, norm_shape s) { return 4 * s.length % LANES == 0 && i * s.length % LANES == 0; }

INLINE vector load_chunk(const aliased_word *group, int i, int first, norm_shape s) {
    const aliased_word *from = group + i * s.length + first;
    return starts_aligned(i, s) ? *(const vector *)from : load_lanes(from, LANES);
}

INLINE void store_chunk(aliased_word *group, int i, int first, vector x, norm_shape s) {
    if (starts_aligned(i, s)) *(vector *)(group + i * s.length + first) = x;
    else store_lanes(group + i * s.length + first, x, LANES);
}

/* The last vector of a row is its tail, in which `within` masks the lanes that belong to the row. */
INLINE void add_squares(vector squares[], vector uppers[], const vector means[], const aliased_word *group, int first, int is_tail,
                        vector within, norm_shape s) {
    vector x[4];
    FOUR(x[i] = abs_words(subtract_words(load_chunk(group, i, first, s), means[i])));
    if (is_tail) FOUR(x[i] = and_words(x[i], within));
    FOUR(x[i] = square_of_half(x[i]));
    FOUR(squares[i] = add_words(squares[i], x[i]));
    FOUR(uppers[i] = add_words(uppers[i], upper_half(x[i])));
}

INLINE void measure_rows(const aliased_word *restrict words, int rows, vector *restrict sums, norm_statistics *restrict found,
                         const norm_numbers *numbers, norm_shape s) {
    const int whole = s.length / LANES * LANES;
    const vector tail = negate_words(greater_words(WORDS(s.length % LANES), lane_numbers()));
    vector rests = WORDS(0);
    found->means = WORDS(numbers->zero);
    if (s.centers) {
        ROLLED for (int row = 0; row < rows; row += 4) {
            const aliased_word *group = words + row * s.length;
            vector totals[4];
            FOUR(totals[i] = whole < s.length ? and_words(load_chunk(group, i, whole, s), tail) : WORDS(0));
            BY_TWO for (int k = 0; k < whole; k += LANES) FOUR(totals[i] = add_words(totals[i], load_chunk(group, i, k, s)));
            FOUR(sums[row + i] = totals[i]);
        }
        const vector totals = *sum_each(sums);
        found->means = rounded_product(totals, WORDS(((1ll << 31) + s.length / 2) / s.length));
        rests = subtract_words(totals, multiply_words(found->means, WORDS(s.length)));
    }
    ROLLED for (int row = 0; row < rows; row += 4) {
        const aliased_word *group = words + row * s.length;
        vector means[4], squares[4], uppers[4];
        FOUR((means[i] = WORDS(lane_of(&found->means, row + i)), squares[i] = uppers[i] = WORDS(0)));
        BY_TWO for (int k = 0; k < whole; k += LANES) add_squares(squares, uppers, means, group, k, 0, tail, s);
        if (whole < s.length) add_squares(squares, uppers, means, group, whole, 1, tail, s);
        FOUR((sums[row + i] = squares[i], sums[LANES + row + i] = uppers[i]));
    }
    finish_statistics(found, sum_each(sums), sum_each(sums + LANES), &rests, s.length, numbers->epsilon);
}

/* A row's last vector runs on into the next row, so it is stored first. */
INLINE void scale_rows(const aliased_word *restrict words, aliased_word *restrict results, int rows, const norm_statistics *restrict found,
                       const vector *restrict factors, const vector *restrict offsets, int shift, norm_shape s) {
    ROLLED for (int row = 0; row < rows; row += 4) {
        vector centers[4], roots[4], x[4];
        int shifts[4];
        FOUR((centers[i] = WORDS(lane_of(&found->centers, row + i)), roots[i] = WORDS(lane_of(&found->roots, row + i))));
        FOUR(shifts[i] = lane_of(&found->shifts, row + i));
        BY_TWO for (int chunk = (s.length - 1) / LANES; chunk >= 0; --chunk) {
            FOUR(x[i] = add_shifted_left(centers[i], load_chunk(words + row * s.length, i, chunk * LANES, s), shifts[i]));
            FOUR(x[i] = fraction_of(x[i], roots[i], s.coarse));
            FOUR(x[i] = fraction_of(x[i], factors[chunk], s.coarse));
            FOUR(x[i] = shifted_right(add_words(x[i], offsets[chunk]), shift));
            FOUR(store_chunk(results + row * s.length, i, chunk * LANES, x[i], s));
        }
    }
}

INLINE int32_t sum_of_four(const vector x[]) {
    const vector total = sum_across(add_words(add_words(x[0], x[1]), add_words(x[2], x[3])), LANES);
    return lane_of(&total, 0);
}

/* Gives every lane the statistics of one long row, which is read in blocks. */
INLINE void measure_long_row(const int8_t *row, vector *restrict words, norm_statistics *found, const norm_numbers *n, norm_shape s) {
    const int block = s.block * s.length;
    int64_t sum = 0, sum_of_squares = 0;
    ROLLED for (int start = 0; start < s.long_length; start += block) {
        const int count = minimum_i32(block, s.long_length - start);
        vector totals[4], squares[4], uppers[4], zeros[4];
        FOUR((totals[i] = squares[i] = uppers[i] = WORDS(0), zeros[i] = WORDS(n->zero)));
        widen_run(words, row + start * s.in_item, count, s.in_item);
        for (int i = count; i % (4 * LANES); ++i) ((aliased_word *)words)[i] = n->zero;
        ROLLED for (int at = 0; at < count; at += 4 * LANES) {
            FOUR(totals[i] = add_words(totals[i], subtract_words(words[at / LANES + i], zeros[i])));
            add_squares(squares, uppers, zeros, (const aliased_word *)words + at, 0, 0, WORDS(0), (norm_shape){.length = LANES});
        }
        const int32_t upper = sum_of_four(uppers);
        sum += sum_of_four(totals);
        sum_of_squares += (int64_t)upper * 65536 + subtract_i32(sum_of_four(squares), shift_left_i32(upper, 16));
    }
    const int64_t mean = s.centers ? sum / s.long_length : 0, rest = s.centers ? sum - mean * s.long_length : 0;
    const float total = (float)(sum_of_squares - mean * (sum + rest)) - (float)rest * ((float)rest / (float)s.long_length);
    found->means = WORDS(mean + n->zero);
    set_statistics(found, splat_float(total + float_of_bits((uint32_t)n->epsilon)), WORDS(rest * (1 << 30) / s.long_length));
}

/* Scratch holds 64 vectors of sums, the statistics, and a block's inputs and results as words, with four spare vectors each. */
INLINE void norm(const void *in, const void *factors, const void *offsets, const int32_t *numbers, void *out, void *scratch,
                 share part, norm_shape s) {
    vector *sums = scratch, *words = sums + 2 * LANES + 4, *results = words + (s.block * s.length + LANES - 1) / LANES + 4;
    norm_statistics *found = (norm_statistics *)(sums + 2 * LANES);
    const norm_numbers *n = (const norm_numbers *)numbers;
    if (s.long_length) {
        const int block = s.block * s.length, blocks = (s.long_length + block - 1) / block;
        const range own = range_of_part(s.rows * blocks, 1, part);
        ROLLED for (int number = own.first; number < own.end; ++number) {
            const int row = number / blocks * s.long_length, start = number % blocks * block, count = minimum_i32(block, s.long_length - start);
            if (number == own.first || start == 0) measure_long_row((const int8_t *)in + row * s.in_item, words, found, n, s);
            widen_run(words, (const int8_t *)in + (row + start) * s.in_item, count, s.in_item);
            scale_rows((const aliased_word *)words, (aliased_word *)results, (count + s.length - 1) / s.length, found, factors, offsets, n->shift, s);
            narrow_run((int8_t *)out + (row + start) * s.out_item, results, count, s.out_item, n->low, n->high);
        }
        return;
    }
    const range own = range_of_part(s.rows, minimum_i32(s.block, 8), part);
    ROLLED for (int top = own.first; top < own.end; top += s.block) {
        const int rows = minimum_i32(s.block, own.end - top), count = rows * s.length;
        widen_run(words, (const int8_t *)in + top * s.length * s.in_item, count, s.in_item);
        measure_rows((const aliased_word *)words, rows, sums, found, n, s);
        scale_rows((const aliased_word *)words, (aliased_word *)results, rows, found, factors, offsets, n->shift, s);
        narrow_run((int8_t *)out + top * s.length * s.out_item, results, count, s.out_item, n->low, n->high);
    }
}
