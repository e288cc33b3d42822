/* Multiplies rows of floats by 4-bit or 8-bit weights, which stay packed.
 *
 * Every 32 terms of a row become 23-bit integers, which is about float32's precision relative to the largest of them.
 * Each integer is three signed bytes, its *digits*, and vrmpy multiplies the weights by one digit at a time. A block's
 * scale is a 31-bit mantissa times one power of two per output, so the blocks are summed in integers too.
 *
 * A *tile* is 32 outputs, one in each lane. It has a vector for each word of their weights, one for each block's
 * mantissas, one for the zero points of every four blocks, and one for the powers. A *run* is 32 terms of one block, or
 * 16 if the block size is no multiple of 32. */
#include "portable.h"

#define PROJECTED_ROWS 4 /* These rows are prepared together, and read a tile while it is in the cache. */
#define TERM_BITS 22
#define LIFT_BITS 3 /* Terms that are far below the row's largest get up to 7 bits more. */
#define LIFTS ((1 << LIFT_BITS) - 1)
#define OWN_ZEROS (-1)

typedef struct {
    int rows, depth, outputs, bits, block;
    int zero;    /* The zero point of all blocks, or OWN_ZEROS. */
    int epsilon; /* The float32 bits of a fused RMS norm's epsilon, or negative for no norm. */
} projection_shape;

/* In scratch, a row has two vectors per 32 terms: the digits, and each run's sum with its lift in the low bits. */
typedef struct {
    const vector *terms;
    int shift; /* Keeps the sum of all blocks within 32 bits. */
    float factor;
} prepared_row;

INLINE int run_of(projection_shape s) { return s.block % LANES ? LANES / 2 : LANES; }

/* Writes the row times its gain to every other vector of `terms`, and returns the norm's factor. */
INLINE float apply_norm(const float *row, const float *gain, vector *terms, projection_shape s) {
    vector squares = WORDS(0);
    for (int k = 0; k < s.depth; k += LANES, terms += 2) {
        const vector x = *terms = load_lanes(row + k, s.depth - k);
        if (s.epsilon < 0) continue;
        squares = add_floats(squares, multiply_floats(x, x));
        *terms = multiply_floats(x, load_lanes(gain + k, s.depth - k));
    }
    if (s.epsilon < 0) return 1.0f;
    return rsqrt_f32(total_of_floats(&squares) / (float)s.depth + float_of_bits((uint32_t)s.epsilon));
}

static __attribute__((noinline, unused)) prepared_row prepare_row(const float *row, const float *gain, vector *terms,
                                                                  projection_shape s) {
    const int vectors = (s.depth + LANES - 1) / LANES;
    const float norm = apply_norm(row, gain, terms, s);
    vector largest = WORDS(0), sizes = WORDS(0);
    for (int i = 0; i < vectors; ++i) largest = maximum_words(largest, abs_floats(terms[2 * i]));
    largest = largest_across(largest);
    const int exponent = exponent_of(lane_of(&largest, 0));
    for (int i = 0; i < vectors; ++i) {
        const vector own = maximum_words(shifted_right(largest_across(abs_floats(terms[2 * i])), 23), WORDS(maximum_i32(exponent - LIFTS, 1)));
        const vector whole = to_fixed_point(terms[2 * i], own, TERM_BITS), lift = subtract_words(WORDS(exponent), own);
        const vector digits = deal_bytes(deal_bytes(xor_words(add_words(whole, WORDS(0x808080)), WORDS(0x808080))));
        terms[2 * i] = s.bits == 4 ? deal_bytes(digits) : digits; /* Low nibbles are the even terms. */
        terms[2 * i + 1] = add_shifted_left(lift, sum_across(whole, run_of(s)), LIFT_BITS);
        sizes = add_shifted_right(add_words(sizes, WORDS(1)), shift_right_words(abs_words(whole), lift), 12);
    }
    /* The sum is below 2^12 times `sizes` times the 2^4 of a weight. */
    sizes = sum_across(sizes, LANES);
    const int shift = maximum_i32(32 - leading_zeros_i32(lane_of(&sizes, 0)) - 14, 0);
    return (prepared_row){terms, shift, power_of(exponent) * two_to_the(shift + s.bits - 4 + 1 - TERM_BITS) * norm};
}

/* Returns the sum of (weight - zero) * term over one run, divided by 16 for 8-bit weights. `digits` points to the run.
 */
INLINE vector sum_of_run(const vector *weights, const aliased_word *digits, int32_t sum, vector zeros, projection_shape s) {
    const int bits = s.bits, run = run_of(s);
    const int32_t low = bits == 4 ? sum : sum & 255, high = sum >> 8; /* The terms' sum, for the zero point. */
    vector totals[] = {s.zero == OWN_ZEROS ? multiply_words(zeros, WORDS(-low)) : WORDS(-low * s.zero), WORDS(0), WORDS(0)};
    if (bits == 8) totals[1] = s.zero == OWN_ZEROS ? multiply_words(zeros, WORDS(-high)) : WORDS(-high * s.zero);
    UNROLLED for (int word = 0; word < run * bits / 32; ++word) {
        const vector bytes = weights[word], even = and_words(bytes, WORDS(0x0F0F0F0F)), odd = high_nibbles(bytes);
        UNROLLED for (int digit = 0; digit < 3; ++digit) {
            if (bits == 8) totals[digit] = add_byte_products(totals[digit], bytes, digits[8 * digit + word]);
            if (bits == 4) totals[digit] = add_byte_products(totals[digit], even, digits[4 * digit + word]);
            if (bits == 4) totals[digit] = add_byte_products(totals[digit], odd, digits[16 + 4 * digit + word]);
        }
    }
    const vector lowest = bits == 4 ? totals[0] : shifted_right(totals[0], 4);
    return add_shifted_left(add_shifted_left(lowest, totals[1], 12 - bits), totals[2], 20 - bits);
}

INLINE vector sum_of_tile(const vector *weights, const vector *mantissas, const vector *zeros, prepared_row row,
                          projection_shape s) {
    const int run = run_of(s), runs = s.depth / run;
    vector total = WORDS(0);
    for (unsigned number = 0; number < (unsigned)runs; ++number, weights += run * s.bits / 32) {
        const unsigned block = number / (unsigned)(s.block / run), term = number * (unsigned)run;
        const vector *own = row.terms + 2 * (term / LANES);
        const aliased_word *digits = (const aliased_word *)own + term % LANES * (unsigned)s.bits / 32;
        const vector own_zeros = s.zero == OWN_ZEROS ? and_words(shifted_right(zeros[block / 4], block % 4 * 8), WORDS(255)) : total;
        const int32_t both = lane_of(own + 1, term % LANES);
        const vector sum = sum_of_run(weights, digits, both >> LIFT_BITS, own_zeros, s);
        total = add_words(total, rounded_product(sum, shifted_right(mantissas[block], row.shift + (both & LIFTS))));
    }
    return total;
}

INLINE void projection(const float *in, const int32_t *used, const float *gain, const void *weights, const void *mantissas,
                       const void *zeros, const float *powers, float *out, void *scratch, share part, projection_shape s) {
    const int rows = minimum_i32(*used, s.rows), words = s.depth * s.bits / 32, blocks = s.depth / s.block;
    const range own = range_of_part((s.outputs + LANES - 1) / LANES, 1, part);
    for (int top = 0; top < rows && own.first < own.end; top += PROJECTED_ROWS) {
        const int count = minimum_i32(rows - top, PROJECTED_ROWS);
        prepared_row prepared[PROJECTED_ROWS];
        for (int i = 0; i < count; ++i)
            prepared[i] = prepare_row(in + (top + i) * s.depth, gain, (vector *)scratch + 2 * i * ((s.depth + LANES - 1) / LANES), s);
        for (int tile = own.first; tile < own.end; ++tile) {
            const vector *packed = (const vector *)weights + tile * words, *scales = (const vector *)mantissas + tile * blocks;
            if (tile + 1 < own.end) prefetch(packed + words, words * VECTOR_BYTES), prefetch(scales + blocks, blocks * VECTOR_BYTES);
            for (int i = 0; i < count; ++i) {
                const vector *own_zeros = (const vector *)zeros + (s.zero == OWN_ZEROS ? tile * ((blocks + 3) / 4) : 0);
                const vector sums = floats_of_words(sum_of_tile(packed, scales, own_zeros, prepared[i], s));
                const vector scaled = multiply_floats(multiply_floats(sums, ((const vector *)powers)[tile]), splat_float(prepared[i].factor));
                store_lanes(out + (top + i) * s.outputs + tile * LANES, scaled, s.outputs - tile * LANES);
            }
        }
    }
}

typedef projection_shape block_rows_shape;

/* Looks up embeddings in the same tiles that a projection reads. The indices must be in range. */
INLINE void block_rows(const int32_t *indices, const void *weights, const void *mantissas, const void *zeros,
                       const float *powers, float *out, share part, block_rows_shape s) {
    const int words = s.depth * s.bits / 32, blocks = s.depth / s.block, in_a_word = 32 / s.bits;
    const range own = range_of_part(s.rows, 1, part);
    for (int row = own.first; row < own.end; ++row) {
        const int tile = indices[row] / LANES, lane = indices[row] % LANES;
        for (int block = 0; block < blocks; ++block) {
            const int32_t mantissa = lane_of((const vector *)mantissas + tile * blocks + block, lane);
            const float scale = (float)mantissa * 0x1p-31f * powers[indices[row]];
            int zero = s.zero;
            if (zero == OWN_ZEROS) zero = lane_of((const vector *)zeros + tile * ((blocks + 3) / 4) + block / 4, lane) >> block % 4 * 8 & 255;
            for (int k = block * s.block; k < (block + 1) * s.block; ++k) {
                const int32_t word = lane_of((const vector *)weights + tile * words + k / in_a_word, lane);
                out[row * s.depth + k] = (float)((word >> k % in_a_word * s.bits & ((1 << s.bits) - 1)) - zero) * scale;
            }
        }
    }
}
