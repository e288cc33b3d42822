/* The KV cache, and attention over it, in integer HVX.
 *
 * Each key and each value is stored in 32-bit fixed point with its own exponent. Every 32 positions of a head form a
 * *page*: first the values, one after the other, and then the keys, transposed so that each has a lane. The lowest byte
 * of a key's first word holds the key's exponent, and that of its second word holds the value's. */
#include "portable.h"

#define CACHED_BITS 30

typedef struct {
    int tokens, heads, shared_heads, width, context;
    int window, is_causal;
    int distances; /* The length of a head's row of the bias, or 0 if there is none. */
    int scale, softcap; /* float32 bit patterns. */
} attention_shape, write_cache_shape;

INLINE int page_of(int position, int head, attention_shape s) { return (position / LANES * s.shared_heads + head) * 2 * s.width; }

static __attribute__((noinline, unused)) void write_cache(const float *keys, const float *values, const int32_t *position,
                                                          const int32_t *count, void *cache, share part, write_cache_shape s) {
    const int tokens = minimum_i32(minimum_i32(*count, s.tokens), s.context - *position);
    const range own = range_of_part(maximum_i32(tokens, 0) * s.shared_heads, 1, part);
    for (int number = own.first; number < own.end; ++number) {
        const int at = *position + number / s.shared_heads;
        const float *key = keys + number * s.width, *value = values + number * s.width;
        const int key_exponent = exponent_of_row(key, s.width), value_exponent = exponent_of_row(value, s.width);
        aliased_word *page = (aliased_word *)cache + page_of(at, number % s.shared_heads, s) * LANES;
        aliased_word *own_key = page + s.width * LANES + at % LANES;
        for (int first = 0; first < s.width; first += LANES) {
            const int left = s.width - first;
            const vector words = to_fixed_point(load_lanes(key + first, left), WORDS(key_exponent), CACHED_BITS);
            for (int i = 0; i < minimum_i32(left, LANES); ++i) own_key[(first + i) * LANES] = lane_of(&words, i);
            store_lanes(page + at % LANES * s.width + first, to_fixed_point(load_lanes(value + first, left), WORDS(value_exponent), CACHED_BITS), left);
        }
        own_key[0] = (own_key[0] & ~255) | key_exponent;
        own_key[LANES] = (own_key[LANES] & ~255) | value_exponent;
    }
}

/* The part of the cache that one query head of one token attends to. */
typedef struct {
    const vector *cache;
    int head, first, end; /* The KV head, and the range of positions. */
    vector *scores;       /* One per position. They are later replaced by the attention weights. */
    const float *bias;    /* One per position. */
    float sink;
} view;

INLINE const vector *keys_at(view v, int position, attention_shape s) { return v.cache + page_of(position, v.head, s) + s.width; }
INLINE vector powers_in(vector words) { return shifted_left(and_words(words, WORDS(255)), 23); }

/* Masks the lanes outside the view, which may be uninitialized. */
INLINE vector where_in_view(view v, int start, vector seen, vector otherwise) {
    const vector lanes = lane_numbers();
    const vector is_seen = and_words(greater_words(lanes, WORDS(v.first - start - 1)), greater_words(WORDS(v.end - start), lanes));
    return select_words(is_seen, seen, otherwise);
}

/* Computes the scores and returns the largest. `words` is scratch for the query. */
INLINE float score_keys(const float *query, vector *words, view v, attention_shape s) {
    /* So the sum fits. */
    const int exponent = exponent_of_row(query, s.width), bits = leading_zeros_i32(s.width - 1) - 1;
    const float softcap = float_of_bits((uint32_t)s.softcap), scale = float_of_bits((uint32_t)s.scale);
    const float factor = power_of(exponent) * two_to_the(3 - bits) * (s.softcap ? scale / softcap : scale);
    for (int i = 0; i < s.width; i += LANES) words[i / LANES] = to_fixed_point(load_lanes(query + i, s.width - i), WORDS(exponent), bits);
    vector peaks = splat_float(v.sink);
    for (int start = v.first / LANES * LANES; start < v.end; start += LANES) {
        const vector *keys = keys_at(v, start, s);
        if (start + LANES < v.end) prefetch(keys_at(v, start + LANES, s) - s.width, 2 * s.width * VECTOR_BYTES);
        vector sums = WORDS(0);
        for (int i = 0; i < s.width; ++i) sums = add_words(sums, rounded_product(keys[i], WORDS(lane_of(words, i))));
        vector scores = multiply_floats(multiply_floats(floats_of_words(sums), splat_float(factor)), powers_in(keys[0]));
        if (s.softcap) scores = multiply_floats(tanh_floats(scores), splat_float(softcap));
        if (s.distances) scores = add_floats(scores, load_lanes(v.bias + start, LANES));
        peaks = maximum_floats(peaks, v.scores[start / LANES] = where_in_view(v, start, scores, splat_float(-INFINITY_F32)));
    }
    for (int by = LANES / 2; by > 0; by /= 2) peaks = maximum_floats(peaks, rotate_lanes(peaks, by));
    return float_of_bits((uint32_t)lane_of(&peaks, 0));
}

/* Turns the scores into fixed-point weights that include each value's exponent. Returns the factor for the sums. */
INLINE float weigh_values(float peak, view v, attention_shape s) {
    vector shares = WORDS(0), weights = WORDS(0);
    if (v.sink > -INFINITY_F32) shares = select_words(greater_words(WORDS(1), lane_numbers()), exp_floats(splat_float(v.sink - peak)), shares);
    for (int start = v.first / LANES * LANES; start < v.end; start += LANES) {
        const vector own = exp_floats(subtract_floats(v.scores[start / LANES], splat_float(peak)));
        shares = add_floats(shares, own);
        v.scores[start / LANES] = where_in_view(v, start, multiply_floats(own, powers_in(keys_at(v, start, s)[1])), WORDS(0));
        weights = add_floats(weights, v.scores[start / LANES]);
    }
    const int exponent = exponent_of((int32_t)bits_of_float(abs_f32(total_of_floats(&weights))));
    for (int i = v.first / LANES; i * LANES < v.end; ++i) v.scores[i] = to_fixed_point(v.scores[i], WORDS(exponent), CACHED_BITS);
    return power_of(exponent) * two_to_the(33 - 2 * CACHED_BITS) / total_of_floats(&shares);
}

/* Sums the weighted values. A partial last vector reads on into the next value, or into the page's keys. */
INLINE void mix_values(float factor, float *out, view v, attention_shape s) {
    for (int column = 0; column < s.width; column += LANES) {
        vector sums = WORDS(0);
        for (int start = v.first / LANES * LANES; start < v.end; start += LANES) {
            const aliased_word *values = (const aliased_word *)(v.cache + page_of(start, v.head, s)) + column;
            for (int i = maximum_i32(v.first - start, 0); i < minimum_i32(v.end - start, LANES); ++i) {
                const vector value = s.width % LANES ? load_lanes(values + i * s.width, LANES) : *(const vector *)(values + i * s.width);
                sums = add_words(sums, rounded_product(value, WORDS(lane_of(v.scores, start + i))));
            }
        }
        store_lanes(out + column, multiply_floats(floats_of_words(sums), splat_float(factor)), s.width - column);
    }
}

INLINE void attention(const float *queries, const void *cache, const int32_t *position, const int32_t *count, const float *bias,
                      const float *sinks, float *out, void *scratch, share part, attention_shape s) {
    const range own = range_of_part(minimum_i32(*count, s.tokens) * s.heads, 1, part);
    for (int number = own.first; number < own.end; ++number) {
        const int head = number % s.heads, at = minimum_i32((s.is_causal ? *position : 0) + number / s.heads, s.context - 1);
        const int end = s.is_causal ? at + 1 : minimum_i32(*position, s.context);
        const float *own_bias = s.distances ? bias + head * s.distances + s.context - 1 - at : bias;
        const view v = {cache, head / (s.heads / s.shared_heads), maximum_i32(end - s.window, 0), end, scratch, own_bias, sinks[head]};
        const float peak = score_keys(queries + number * s.width, v.scores + s.context / LANES, v, s);
        mix_values(weigh_values(peak, v, s), out + number * s.width, v, s);
    }
}
