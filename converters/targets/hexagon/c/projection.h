/* Multiplies rows of floats by 4-bit or 8-bit weights, which stay packed.
 *
 * Every 32 terms of a row become 23-bit integers, which is about float32's precision relative to the largest of them.
 * Each integer is three signed bytes, its *digits*, and vrmpy multiplies the weights by one digit at a time. A block's
 * scale is a 31-bit mantissa times one power of two per output, so the blocks are summed in integers too.
 *
 * A *tile* is 32 outputs, one in each lane. It has a vector for each word of their weights, one for each block's
 * mantissas (or for two blocks', if 16 bits hold them), one for the zero points of every four blocks, and one for the
 * powers. A *run* is 32 terms of one block, or 16 if the block size is no multiple of 32. */
#include "shuffles.h"

#define PROJECTED_ROWS 4 /* These rows are prepared together, and read a tile while it is in the cache. */
#define SHARED_ROWS 64   /* From so many on, threads share out the rows and not the tiles, so that no two prepare one row. */
#define TERM_BITS 22
#define LIFT_BITS 3 /* Terms that are far below the row's largest get up to 7 bits more. */
#define LIFTS ((1 << LIFT_BITS) - 1)
#define OWN_ZEROS (-1)

typedef struct {
    int rows, depth, outputs, bits, block;
    int has_short_mantissas;
    int zero;    /* The zero point of all blocks, or OWN_ZEROS. */
    int epsilon; /* The float32 bits of a fused norm's epsilon, or negative for no norm. */
    int centered; /* True for a layer norm, and false for an RMS norm. */
    int experts, choices, shares_rows; /* Of a mixture. `rows` then counts tokens, and `outputs` those of one expert. */
} projection_shape;

/* In scratch, a row has two vectors per 32 terms: the digits, and each run's sum with its lift in the low bits. */
typedef struct {
    const vector *terms;
    int shift; /* Keeps the sum of all blocks within 32 bits. */
    float factor;
} prepared_row;

INLINE int run_of(projection_shape s) { return s.block % LANES ? LANES / 2 : LANES; }

INLINE int mantissa_vectors(projection_shape s) { return (s.depth / s.block + s.has_short_mantissas) >> s.has_short_mantissas; }

INLINE vector mantissas_of(const vector *tile, unsigned block, projection_shape s) {
    if (!s.has_short_mantissas) return tile[block];
    return and_words(shifted_left(tile[block / 2], ~block % 2 * 16), WORDS(-65536));
}

INLINE float mean_of_row(const float *row, int depth) {
    vector sums = load_lanes(row, depth);
    for (int k = LANES; k < depth; k += LANES) sums = add_floats(sums, load_lanes(row + k, depth - k));
    return total_of_floats(&sums) / (float)depth;
}

/* Writes the row, centered and times its gain, to every other vector of `terms`, and returns the norm's factor. */
INLINE float apply_norm(const float *row, const float *gain, vector *terms, projection_shape s) {
    vector squares = WORDS(0);
    const vector mean = splat_float(s.centered ? mean_of_row(row, s.depth) : 0.0f);
    for (int k = 0; k < s.depth; k += LANES, terms += 2) {
        vector x = *terms = load_lanes(row + k, s.depth - k);
        if (s.epsilon < 0) continue;
        if (s.centered) *terms = subtract_floats(x, mean), x = load_lanes(terms, s.depth - k); /* The spare lanes stay zero. */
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

#define FOR_EACH_ROW FOR_EACH_OF(i, count, PROJECTED_ROWS)

/* Adds the products of two words of a row's digits, which one load brings, with two vectors of weights. */
INLINE vector add_two_products(vector total, const vector weights[], const aliased_word *digits) {
    const uint64_t both = *(const eight_bytes *)digits;
    return add_byte_products(add_byte_products(total, weights[0], (int32_t)both), weights[1], (int32_t)(both >> 32));
}

/* Computes each row's sum of (weight - zero) * term over one run, divided by 16 for 8-bit weights. `digits` point to
 * the run, and `sums` are the terms' own sums. */
INLINE void sums_of_run(vector results[], int count, const vector *weights, const aliased_word *const digits[], const int32_t sums[],
                        vector zeros, projection_shape s) {
    const int bits = s.bits;
    vector totals[PROJECTED_ROWS][3];
    FOR_EACH_ROW {
        const int32_t low = bits == 4 ? sums[i] : sums[i] & 255, high = bits == 4 ? 0 : sums[i] >> 8;
        totals[i][0] = s.zero == OWN_ZEROS ? multiply_words(zeros, WORDS(-low)) : WORDS(-low * s.zero);
        totals[i][1] = s.zero == OWN_ZEROS && bits == 8 ? multiply_words(zeros, WORDS(-high)) : WORDS(-high * s.zero);
        totals[i][2] = WORDS(0);
    }
    UNROLLED for (int word = 0; word < run_of(s) * bits / 32; word += 2) {
        const vector even[] = {and_words(weights[word], WORDS(0x0F0F0F0F)), and_words(weights[word + 1], WORDS(0x0F0F0F0F))};
        const vector odd[] = {high_nibbles(weights[word]), high_nibbles(weights[word + 1])};
        FOR_EACH_ROW FOR_EACH_OF(digit, 3, 3)
            totals[i][digit] = add_two_products(totals[i][digit], bits == 8 ? weights + word : even, digits[i] + bits * digit + word);
        if (bits == 8) continue;
        FOR_EACH_ROW FOR_EACH_OF(digit, 3, 3) totals[i][digit] = add_two_products(totals[i][digit], odd, digits[i] + 16 + 4 * digit + word);
    }
    FOR_EACH_ROW results[i] = add_shifted_left(bits == 4 ? totals[i][0] : shifted_right(totals[i][0], 4), totals[i][1], 12 - bits);
    FOR_EACH_ROW results[i] = add_shifted_left(results[i], totals[i][2], 20 - bits);
}

/* The rows share each load of the weights, and its unpacking. */
INLINE void sums_of_tile(vector totals[], int count, const vector *weights, const vector *mantissas, const vector *zeros,
                         const prepared_row rows[], projection_shape s) {
    const int run = run_of(s), runs = s.depth / run, pitch = 2 * ((s.depth + LANES - 1) / LANES);
    vector running[PROJECTED_ROWS], results[PROJECTED_ROWS];
    FOR_EACH_ROW running[i] = WORDS(0);
    ROLLED for (unsigned number = 0; number < (unsigned)runs; ++number, weights += run * s.bits / 32) {
        const unsigned block = number / (unsigned)(s.block / run), term = number * (unsigned)run;
        const vector *own = rows->terms + 2 * (term / LANES);
        const aliased_word *digits[PROJECTED_ROWS];
        int32_t both[PROJECTED_ROWS], sums[PROJECTED_ROWS];
        FOR_EACH_ROW digits[i] = (const aliased_word *)(own + i * pitch) + term % LANES * (unsigned)s.bits / 32;
        FOR_EACH_ROW both[i] = lane_of(own + i * pitch + 1, term % LANES), sums[i] = both[i] >> LIFT_BITS;
        const vector own_zeros = s.zero == OWN_ZEROS ? and_words(shifted_right(zeros[block / 4], block % 4 * 8), WORDS(255)) : WORDS(0);
        sums_of_run(results, count, weights, digits, sums, own_zeros, s);
        const vector scales = mantissas_of(mantissas, block, s);
        FOR_EACH_ROW running[i] = add_words(running[i], rounded_product(results[i], shifted_right(scales, rows[i].shift + (both[i] & LIFTS))));
    }
    FOR_EACH_ROW totals[i] = running[i];
}

static __attribute__((noinline, cold, unused)) void scale_by_odd_factor(vector *x, const vector *powers, float factor) {
    *x = multiply_floats(multiply_floats(floats_of_words(*x), *powers), splat_float(factor));
}

/* Returns sums * powers * factor. A result that would be subnormal is zero, unless the factor is subnormal itself. */
INLINE vector scaled_to_floats(vector sums, vector powers, float factor) {
    const uint32_t bits = bits_of_float(factor), exponent = bits >> 23;
    if (__builtin_expect(exponent == 0 || exponent >= 255, 0)) {
        vector both[] = {sums, powers};
        scale_by_odd_factor(both, both + 1, factor);
        return *both;
    }
    const vector product = rounded_product(sums, WORDS((bits << 8 | 1u << 31) >> 1)), size = floats_of_words(abs_words(product));
    const vector field = clamped(add_shifted_right(add_shifted_right(WORDS((int)exponent - 253), powers, 23), size, 23), 0, 255);
    const vector has_digits = and_words(greater_words(field, WORDS(0)), greater_words(WORDS(255), field));
    const vector result = add_shifted_left(select_words(has_digits, and_words(size, WORDS((1 << 23) - 1)), WORDS(0)), field, 23);
    return select_words(product, add_words(result, and_words(product, WORDS(INT32_MIN))), product);
}

typedef struct {
    const vector *weights, *mantissas, *zeros, *powers;
} tiled_matrix;

/* Multiplies up to PROJECTED_ROWS rows by this thread's tiles of a matrix that starts at the tile `first`. */
INLINE void project_rows(const float *const in[], float *const out[], int count, const float *gain, tiled_matrix matrix, int first,
                         range own, void *scratch, projection_shape s) {
    const int words = s.depth * s.bits / 32, blocks = s.depth / s.block, pitch = mantissa_vectors(s);
    prepared_row prepared[PROJECTED_ROWS];
    for (int i = 0; i < count; ++i) prepared[i] = prepare_row(in[i], gain, (vector *)scratch + 2 * i * ((s.depth + LANES - 1) / LANES), s);
    for (int number = own.first; number < own.end; ++number) {
        const int tile = first + number;
        const vector *packed = matrix.weights + tile * words, *scales = matrix.mantissas + tile * pitch;
        if (number + 1 < own.end) prefetch(packed + words, words * VECTOR_BYTES), prefetch(scales + pitch, pitch * VECTOR_BYTES);
        const vector *zeros = matrix.zeros + (s.zero == OWN_ZEROS ? tile * ((blocks + 3) / 4) : 0);
        vector sums[PROJECTED_ROWS];
        if (s.rows >= PROJECTED_ROWS && count == PROJECTED_ROWS) sums_of_tile(sums, PROJECTED_ROWS, packed, scales, zeros, prepared, s);
        else ROLLED for (int i = 0; i < count; ++i) sums_of_tile(sums + i, 1, packed, scales, zeros, prepared + i, s);
        ROLLED for (int i = 0; i < count; ++i)
            store_lanes(out[i] + number * LANES, scaled_to_floats(sums[i], matrix.powers[tile], prepared[i].factor), s.outputs - number * LANES);
    }
}

INLINE void projection(const float *in, const int32_t *used, const float *gain, const void *weights, const void *mantissas,
                       const void *zeros, const void *powers, float *out, void *scratch, share part, projection_shape s) {
    const int used_rows = minimum_i32(*used, s.rows), tiles = (s.outputs + LANES - 1) / LANES, by_rows = used_rows >= SHARED_ROWS;
    const range rows = by_rows ? range_of_part(used_rows, PROJECTED_ROWS, part) : (range){0, used_rows};
    const range own = by_rows ? (range){0, tiles} : range_of_part(tiles, 1, part);
    for (int top = rows.first; top < rows.end; top += PROJECTED_ROWS) {
        const int count = minimum_i32(rows.end - top, PROJECTED_ROWS);
        const float *from[PROJECTED_ROWS];
        float *to[PROJECTED_ROWS];
        for (int i = 0; i < count; ++i) from[i] = in + (top + i) * s.depth, to[i] = out + (top + i) * s.outputs;
        project_rows(from, to, count, gain, (tiled_matrix){weights, mantissas, zeros, powers}, 0, own, scratch, s);
    }
}

typedef projection_shape expert_projection_shape;

/* Takes the experts in turn, so that the tokens which chose one share its weights. Each expert starts a new tile. */
INLINE void expert_projection(const float *in, const int32_t *used, const int32_t *chosen, const void *weights, const void *mantissas,
                              const void *zeros, const void *powers, float *out, void *scratch, share part, expert_projection_shape s) {
    const int choices = minimum_i32(*used, s.rows) * s.choices, tiles = (s.outputs + LANES - 1) / LANES;
    const range own = range_of_part(tiles, 1, part);
    for (int expert = 0; expert < s.experts && own.first < own.end; ++expert) {
        for (int choice = 0; choice < choices;) {
            const float *from[PROJECTED_ROWS];
            float *to[PROJECTED_ROWS];
            int count = 0;
            for (; choice < choices && count < PROJECTED_ROWS; ++choice) {
                if (minimum_i32(maximum_i32(chosen[choice], 0), s.experts - 1) != expert) continue;
                from[count] = in + (s.shares_rows ? choice / s.choices : choice) * s.depth;
                to[count++] = out + choice * s.outputs;
            }
            if (count) project_rows(from, to, count, in, (tiled_matrix){weights, mantissas, zeros, powers}, expert * tiles, own, scratch, s);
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
            const vector of_tile = mantissas_of((const vector *)mantissas + tile * mantissa_vectors(s), (unsigned)block, s);
            const int32_t mantissa = lane_of(&of_tile, lane);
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
