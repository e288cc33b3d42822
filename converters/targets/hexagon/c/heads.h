/* One head of quantized attention, in 8 or 16 bits. It rounds wherever the model does, and gives the same bits as
 * separate steps for the two products and the softmax would.
 *
 * It takes 32 queries at a time, one in each lane. So a score is a vector, no sum runs across lanes, and only those
 * queries' scores are ever stored.
 *
 * vrmpy multiplies unsigned bytes in lanes by signed bytes from a scalar register. Queries and attention weights are the
 * former, and keys and values the latter. A 16-bit number is two such digits, and the products of two digits are summed
 * by their *place*: 0, 1 or 2 bytes. */
#include "shuffles.h"

#define HEAD_MOST_ADDENDS 2
#define HEAD_MOST_FACTORS 6
#define HEAD_ROWS 4 /* The keys or channels that share each load of a vector. */

typedef struct {
    int item;  /* The bytes of an element. */
    int pitch; /* The bytes from one token to the next. */
    int grain; /* Every token starts at a multiple of so many bytes: 8, 4 or 1. */
} head_operand;

typedef struct {
    int queries, keys, depth, width;
    int padded_depth, padded_width; /* Powers of two, from 8 to 128. */
    head_operand query, key, value, out;
    int weight_item;
    int addends, masked, degree, coarse;
    /* Heads with few queries share the lanes. `depth` and `width` then cover all of them, and a query is zero in the
     * channels of the others. */
    int heads;
    int lifts; /* Nonzero if either rescaling has a `lift`. */
    int tile_steps[HEAD_MOST_ADDENDS + 1]; /* The vectors between two tiles of queries, in each addend and in the mask. */
} head_shape;

/* Sums become stored numbers: `dropped` bits go, and the rest is limited, lifted, scaled and clamped. */
typedef struct {
    int32_t dropped, limit, lift, multiplier, down, zero, low, high;
} head_rescaling;

/* These are data, so that layers of one shape share their code. vectors/forms.py has the softmax's formula. */
typedef struct {
    int32_t query_zero, key_zero, value_zero;
    head_rescaling scores, result;
    struct {
        int32_t factor, shift, low, high;
    } sums[HEAD_MOST_ADDENDS];
    int32_t farthest, lift, slope, multiplier, down, most;
    int32_t factors[HEAD_MOST_FACTORS];
} head_numbers;

/* These return digit `d` of a number, counted from the lowest. */
INLINE int unsigned_digit(int x, int d, int item) { return (x + (item == 1 ? 128 : 32768)) >> 8 * d & 255; }
INLINE int signed_digit(int x, int d, int item) { return d + 1 < item ? (x & 255) - 128 : x >> 8 * d; }

INLINE void copy_tokens(int8_t *restrict to, int to_pitch, const int8_t *restrict from, int from_pitch, int count, int bytes, int grain) {
    BY_FOUR for (; count > 0; --count, to += to_pitch, from += from_pitch) {
        if (grain == 8 && bytes <= 64) {
            FOR_EACH_OF(i, bytes / 8, 8) ((eight_bytes *)to)[i] = ((const eight_bytes *)from)[i];
        } else if (grain == 4 && bytes <= 32) {
            FOR_EACH_OF(i, bytes / 4, 8) ((four_bytes *)to)[i] = ((const four_bytes *)from)[i];
        } else {
            for (int at = 0; at < bytes; at += VECTOR_BYTES) store_bytes(to + at, load_bytes(from + at, bytes - at), bytes - at);
        }
    }
}

/* Copies tokens of `length` elements into rows of `padded`, and flips the bits `flip` of each word. The padding ends
 * as zeros. Returns the number of vectors, for a multiple of 32 tokens. */
INLINE int gather_tokens(vector *restrict to, const int8_t *restrict from, int tokens, int length, int padded, int32_t flip,
                         head_operand x) {
    const int count = (tokens + LANES - 1) / LANES * padded * x.item / 4;
    if (length < padded) BY_TWO for (int i = 0; i < count; ++i) to[i] = WORDS(flip);
    copy_tokens((int8_t *)to, padded * x.item, from, x.pitch, tokens, length * x.item, x.grain);
    if (flip) BY_TWO for (int i = 0; i < count; ++i) to[i] = xor_words(to[i], WORDS(flip));
    return count;
}

/* Gathers the queries of several heads as one tile, as gather_tokens does. */
INLINE void gather_heads(vector *restrict to, const int8_t *restrict from, int zero, int32_t flip, head_shape s) {
    const int count = s.padded_depth * s.query.item / 4, pitch = s.padded_depth * s.query.item, bytes = s.depth / s.heads * s.query.item;
    const vector zeros = WORDS(s.query.item == 1 ? (zero & 255) * 0x01010101u : (zero & 65535) * 0x00010001u);
    BY_TWO for (int i = 0; i < count; ++i) to[i] = zeros;
    ROLLED for (int h = 0; h < s.heads; ++h)
        copy_tokens((int8_t *)to + h * (s.queries * pitch + bytes), pitch, from + h * bytes, s.query.pitch, s.queries, bytes, s.query.grain);
    BY_TWO for (int i = 0; i < count; ++i) to[i] = xor_words(to[i], WORDS(flip));
}

/* The digits of a product's operands. The lanes' have `words` vectors each, and the rows' are `plane` bytes apart. */
typedef struct {
    const vector *lanes;
    int lane_digits, words;
    const int8_t *rows;
    int row_digits, pitch, plane;
} head_product;

INLINE int places_of(head_product p) { return p.lane_digits + p.row_digits - 1; }

/* Adds the products of `terms` bytes of `count` rows, from row `first` on. It reads up to a multiple of 8. */
INLINE void add_row_products(vector sums[][3], int first, int count, int terms, head_product p) {
    BY_FOUR for (int word = 0; word < (terms + 7) / 8 * 2; word += 2) FOR_EACH_OF(j, p.row_digits, 2) {
        uint64_t bytes[HEAD_ROWS];
        FOR_EACH_OF(r, count, HEAD_ROWS) bytes[r] = *(const eight_bytes *)(p.rows + j * p.plane + (first + r) * p.pitch + 4 * word);
        FOR_EACH_OF(half, 2, 2) FOR_EACH_OF(i, p.lane_digits, 2) FOR_EACH_OF(r, count, HEAD_ROWS)
            sums[r][i + j] = add_byte_products(sums[r][i + j], p.lanes[i * p.words + word + half], (int32_t)(bytes[r] >> 32 * half));
    }
}

/* Computes, by place, what the rows' zero point takes from each lane. */
INLINE void start_sums(vector starts[3], int terms, int zero, head_product p) {
    FOR_EACH_OF(place, 3, 3) starts[place] = WORDS(0);
    FOR_EACH_OF(i, p.lane_digits, 2) {
        vector total = WORDS(0);
        BY_FOUR for (int word = 0; word < (terms + 3) / 4; ++word) total = add_byte_products(total, p.lanes[i * p.words + word], 0x01010101);
        FOR_EACH_OF(j, p.row_digits, 2) starts[i + j] = subtract_words(starts[i + j], multiply_words(total, WORDS(signed_digit(zero, j, p.row_digits))));
    }
}

/* Turns the sums of four rows into stored numbers, which are not yet clamped. */
INLINE void rescale_sums(vector x[], vector sums[][3], int places, int lifts, head_rescaling r) {
    FOUR(x[i] = sums[i][0]);
    if (places > 1) {
        const int up = 8 * (places - 1) - r.dropped, limit = (1 << (30 - up)) - 1;
        vector upper[4];
        FOUR((upper[i] = add_shifted_right(sums[i][1], x[i], 8), x[i] = and_words(x[i], WORDS(255))));
        if (places == 3) FOUR(x[i] = add_shifted_left(x[i], and_words(upper[i], WORDS(255)), 8));
        if (places == 3) FOUR(upper[i] = add_shifted_right(sums[i][2], upper[i], 8));
        FOUR(upper[i] = clamped(upper[i], -limit, limit));
        FOUR(x[i] = add_shifted_left(shifted_right(x[i], r.dropped), upper[i], up));
    }
    if (lifts) FOUR(x[i] = shifted_left(clamped(x[i], -r.limit, r.limit), r.lift));
    FOUR(x[i] = doubled_high_words(x[i], WORDS(r.multiplier)));
    FOUR(x[i] = shifted_right(add_shifted_right(WORDS(2 * r.zero + 1), x[i], r.down), 1));
}

/* Computes, by place, what the queries' zero point takes from each key. That is the first word of the key's row. */
INLINE void correct_keys(vector *restrict corrections, const vector *restrict digits, int count, const head_numbers *n, head_shape s) {
    BY_TWO for (int v = 0; v < count; ++v) {
        vector sums[] = {WORDS(0), WORDS(0), WORDS(0)};
        FOR_EACH_OF(j, s.key.item, 2) {
            const vector words = add_byte_products(WORDS(0), xor_words(digits[j * count + v], WORDS(0x80808080u)), 0x01010101);
            const int offset = 128 * s.padded_depth + s.depth * signed_digit(n->key_zero, j, s.key.item);
            const vector total = subtract_words(WORDS(offset), sum_across(words, s.padded_depth / 4));
            FOR_EACH_OF(i, s.query.item, 2) sums[i + j] = add_words(sums[i + j], multiply_words(total, WORDS(unsigned_digit(n->query_zero, i, s.query.item))));
        }
        FOR_EACH_OF(place, s.query.item + s.key.item - 1, 3) corrections[place * count + v] = sums[place];
    }
}

/* Writes a tile's scores, and returns the largest of each lane. */
INLINE vector score_tile(vector *restrict scores, const aliased_word *restrict corrections, const vector *const added[],
                         head_product p, head_numbers n, head_shape s) {
    const int together = minimum_i32(s.keys, HEAD_ROWS);
    vector starts[3], peaks = WORDS(INT32_MIN);
    start_sums(starts, s.depth, n.key_zero, p);
    ROLLED for (int start = 0; start < s.keys; start += together) {
        const int first = minimum_i32(start, s.keys - together); /* The last keys step back, and are scored again. */
        vector sums[HEAD_ROWS][3], x[HEAD_ROWS];
        FOR_EACH_OF(place, places_of(p), 3)
            FOUR(sums[i][place] = add_words(starts[place], WORDS(corrections[(place * p.plane + (first + i % together) * p.pitch) / 4])));
        add_row_products(sums, first, together, s.depth, p);
        rescale_sums(x, sums, places_of(p), s.lifts, n.scores);
        FOUR(x[i] = clamped(x[i], n.scores.low, n.scores.high));
        FOR_EACH_OF(a, s.addends, HEAD_MOST_ADDENDS) {
            FOUR(x[i] = short_product_words(WORDS(n.sums[a].factor), x[i]));
            FOUR(x[i] = shifted_right(add_words(x[i], added[a][first + i % together]), n.sums[a].shift));
            FOUR(x[i] = clamped(x[i], n.sums[a].low, n.sums[a].high));
        }
        if (s.masked) FOUR(x[i] = minimum_words(x[i], added[HEAD_MOST_ADDENDS][first + i % together]));
        FOR_EACH_OF(i, together, HEAD_ROWS) scores[first + i] = x[i], peaks = maximum_words(peaks, x[i]);
    }
    return peaks;
}

/* Computes 2^59 / x, for x from 2^29 to 2^30. */
INLINE vector reciprocal_of(vector x) {
    vector inverse = subtract_words(WORDS(1515870810), shifted_product_words(x, WORDS(1010580540), WORDS(30)));
    ROLLED for (int step = 0; step < 3; ++step)
        inverse = shifted_product_words(inverse, subtract_words(WORDS(1 << 30), shifted_product_words(x, inverse, WORDS(30))), WORDS(29));
    return inverse;
}

/* Replaces up to four scores with their exponentials. It adds those to `total`, and their upper bits to `upper`. */
INLINE void exponentiate(vector *scores, int count, vector peaks, vector *total, vector *upper, head_numbers n, head_shape s) {
    vector exponents[4], fractions[4], x[4];
    FOUR(x[i] = shifted_left(minimum_words(subtract_words(peaks, scores[i % count]), WORDS(n.farthest)), n.lift));
    FOUR(exponents[i] = rounded_product(x[i], WORDS(n.slope)));
    FOUR((fractions[i] = and_words(shifted_left(exponents[i], 8), WORDS(INT32_MAX)), x[i] = WORDS(n.factors[0])));
    FOR_EACH_OF(term, s.degree, HEAD_MOST_FACTORS - 1) {
        FOUR(x[i] = fraction_of(x[i], fractions[i], s.coarse));
        FOUR(x[i] = add_words(x[i], WORDS(n.factors[term + 1])));
    }
    FOUR(x[i] = shift_right_words(x[i], minimum_words(shifted_right(exponents[i], 23), WORDS(31))));
    FOR_EACH_OF(i, count, 4) scores[i] = x[i], *total = add_words(*total, x[i]), *upper = add_shifted_right(*upper, x[i], 15);
}

/* Turns the scores into the digits of the attention weights, without their zero point. A word holds four keys'. */
INLINE void weigh_scores(vector *restrict weights, vector *restrict scores, vector peaks, int words, head_numbers n, head_shape s) {
    vector total = WORDS(0), upper = WORDS(0);
    ROLLED for (int key = 0; key + 4 <= s.keys; key += 4) exponentiate(scores + key, 4, peaks, &total, &upper, n, s);
    if (s.keys % 4) exponentiate(scores + s.keys / 4 * 4, s.keys % 4, peaks, &total, &upper, n, s);
    for (int key = s.keys; key < 4 * words; ++key) scores[key] = WORDS(0);

    const vector rest = subtract_words(total, shifted_left(upper, 15)), whole = add_shifted_right(upper, rest, 15);
    const vector spare = subtract_words(leading_zeros_words(whole), WORDS(2));
    const vector mantissa = add_shifted_right(shift_left_words(whole, spare), shift_left_words(and_words(rest, WORDS(32767)), spare), 15);
    const vector factor = rounded_product(reciprocal_of(mantissa), WORDS(n.multiplier));
    const vector down = minimum_words(subtract_words(WORDS(n.down), spare), WORDS(31)), even = WORDS(0x00FF00FF);
    BY_TWO for (int word = 0; word < words; ++word) {
        vector w[4];
        FOUR(w[i] = s.coarse ? upper_product(scores[4 * word + i], factor) : doubled_high_words(scores[4 * word + i], factor));
        FOUR(w[i] = minimum_words(halve_rounding_up(shift_right_words(w[i], down)), WORDS(n.most)));
        const vector x = add_shifted_left(w[0], w[2], 16), y = add_shifted_left(w[1], w[3], 16);
        weights[word] = s.weight_item == 1 ? add_shifted_left(x, y, 8) : add_shifted_left(and_words(x, even), and_words(y, even), 8);
        if (s.weight_item == 2) weights[words + word] = add_words(and_words(shifted_right(x, 8), even), and_words(y, WORDS(0xFF00FF00u)));
    }
}

/* Writes the results as [channel][query]. */
INLINE void mix_tile(vector *restrict results, head_product p, head_numbers n, head_shape s) {
    vector starts[3];
    start_sums(starts, s.keys, n.value_zero, p);
    ROLLED for (int first = 0; first < s.width; first += HEAD_ROWS) {
        vector sums[HEAD_ROWS][3], words[HEAD_ROWS];
        FOR_EACH_OF(r, HEAD_ROWS, HEAD_ROWS) FOR_EACH_OF(place, 3, 3) sums[r][place] = starts[place];
        add_row_products(sums, first, HEAD_ROWS, s.keys, p);
        rescale_sums(words, sums, places_of(p), s.lifts, n.result);
        FOR_EACH_OF(i, s.out.item, 2) results[first / HEAD_ROWS * s.out.item + i] = narrowed(words + 2 * i, s.out.item, n.result.low, n.result.high);
    }
}

/* An addend or the mask is [tile][key][32 queries], in words. kernels/heads.py repeats the sizes of the scratch's parts. */
INLINE void head(const void *queries, const void *keys, const void *values, const void *first_addend, const void *second_addend,
                 const void *mask, const int32_t *numbers, void *out, void *scratch, share part, head_shape s) {
    const head_numbers *n = (const head_numbers *)numbers;
    const range own = range_of_part((s.queries + LANES - 1) / LANES, 1, part);
    if (own.first == own.end) return;
    const int tiles = (s.keys + LANES - 1) / LANES, plane = tiles * s.padded_depth / 4, words = (s.keys + 7) / 8 * 2;
    const int key_room = plane * s.key.item, value_room = tiles * s.padded_width / 4 * s.value.item;
    const int tile_room = maximum_i32(s.padded_depth, s.padded_width) / 2;
    vector *const key_area = scratch, *const corrections = key_area + 2 * key_room, *const value_area = corrections + 3 * plane;
    vector *const scores = value_area + 2 * value_room, *const weights = scores + 4 * words, *const area = weights + 2 * words;

    gather_tokens(key_area, keys, s.keys, s.depth, s.padded_depth, s.key.item == 2 ? 0x00800080 : 0, s.key);
    const vector *key_digits = to_columns(key_area, key_area + key_room, key_room, s.key.item, 1);
    correct_keys(corrections, key_digits, plane, n, s);
    gather_tokens(value_area, values, s.keys, s.width, s.padded_width, s.value.item == 2 ? 0x00800080 : 0, s.value);
    const vector *value_digits = to_columns(value_area, value_area + value_room, value_room, s.padded_width * s.value.item, 1);

    ROLLED for (int tile = own.first; tile < own.end; ++tile) {
        const int count = minimum_i32(LANES, s.queries - tile * LANES), each = s.padded_depth / 4;
        const int32_t flip = (int32_t)(s.query.item == 2 ? 0x80008000u : 0x80808080u);
        if (s.heads > 1) gather_heads(area, queries, n->query_zero, flip, s);
        else gather_tokens(area, (const int8_t *)queries + tile * LANES * s.query.pitch, count, s.depth, s.padded_depth, flip, s.query);
        vector *digits = to_columns(area, area + tile_room, each * s.query.item, s.query.item, 1), *lanes = digits;
        vector *spare = digits == area ? area + tile_room : area;
        for (int i = s.query.item - 1; i >= 0; --i) lanes = to_columns(digits + i * each, spare + i * each, each, each, 4);

        const vector *const added[] = {(const vector *)first_addend + tile * s.tile_steps[0], (const vector *)second_addend + tile * s.tile_steps[1],
                                       (const vector *)mask + tile * s.tile_steps[2]};
        const head_product scoring = {lanes, s.query.item, each, (const int8_t *)key_digits, s.key.item, s.padded_depth, plane * VECTOR_BYTES};
        weigh_scores(weights, scores, score_tile(scores, (const aliased_word *)corrections, added, scoring, *n, s), words, *n, s);
        const int row = tiles * LANES;
        mix_tile(area, (head_product){weights, s.weight_item, words, (const int8_t *)value_digits, s.value.item, row * s.value.item, row}, *n, s);

        const int8_t *rows = (const int8_t *)to_rows(area, area + tile_room, s.padded_width / 4 * s.out.item, s.padded_width, s.out.item);
        int8_t *to = (int8_t *)out + tile * LANES * s.out.pitch;
        const int pitch = s.padded_width * s.out.item, bytes = s.width / s.heads * s.out.item;
        ROLLED for (int h = 0; h < s.heads; ++h) copy_tokens(to + h * bytes, s.out.pitch, rows + h * (count * pitch + bytes), pitch, count, bytes, s.out.grain);
    }
}
