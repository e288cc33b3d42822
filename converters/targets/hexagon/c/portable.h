/* Operations on 32 lanes, for kernels that are written once. Without HVX each is a loop that gives the same bits. */
#include "floats.h"

#define LANES 32

#if USE_HVX
INLINE vector rounded_product(vector a, vector b) { return rounded_product_words(a, b); }
INLINE vector doubled_high_words(vector a, vector b) { return high_product(a, b, ROUND_ONCE); } /* Rounded down. */
INLINE vector square_of_half(vector x) { return HVX(vmpyiewuh)(x, x); } /* For an x below 2^16. */
INLINE vector upper_half(vector x) { return HVX(vlsrw)(x, 16); }
INLINE vector halve_rounding_up(vector x) { return HVX(vavgwrnd)(x, WORDS(0)); }
INLINE vector shifted_left(vector x, int bits) { return HVX(vaslw)(x, bits); }
INLINE vector shifted_right(vector x, int bits) { return HVX(vasrw)(x, bits); }
INLINE vector add_shifted_left(vector total, vector x, int bits) { return HVX(vaslw_acc)(total, x, bits); }
INLINE vector add_shifted_right(vector total, vector x, int bits) { return HVX(vasrw_acc)(total, x, bits); }
INLINE vector high_nibbles(vector bytes) { return HVX(vlsrb)(bytes, 4); }

/* Adds the products of each lane's four unsigned bytes with the four signed ones of `word`. */
INLINE vector add_byte_products(vector total, vector bytes, int32_t word) { return HVX(vrmpybus_acc)(total, bytes, word); }

/* Returns the even bytes, followed by the odd ones. */
INLINE vector deal_bytes(vector bytes) { return HVX(vdealb)(bytes); }
INLINE vector rotate_lanes(vector x, int lanes) { return HVX(vror)(x, 4 * lanes); }

/* Loads up to 32 words from any address. Lanes from `count` on are zero. */
INLINE vector load_lanes(const void *from, int count) { return count >= LANES ? load(from) : and_words(load_first(from, 4 * count), first_bytes(4 * count)); }
INLINE void store_lanes(void *to, vector x, int count) { count >= LANES ? store(to, x) : store_near_the_end(to, x, 4 * count); }
#else
typedef struct __attribute__((may_alias)) {
    int32_t lane[LANES];
} vector;

/* A copy of these loops in each step would make a build take minutes. */
#undef INLINE
#define INLINE static inline __attribute__((unused))

#define LANEWISE(declaration, word)                                       \
    INLINE vector declaration {                                           \
        vector result;                                                    \
        for (int i = 0; i < LANES; ++i) result.lane[i] = (int32_t)(word); \
        return result;                                                    \
    }
typedef int32_t unaligned_word __attribute__((may_alias, aligned(1)));
#define REAL(x) float_of_bits((uint32_t)x.lane[i])
#define WORDS(x) same_word((int32_t)(x))

LANEWISE(same_word(int32_t x), x)
LANEWISE(splat_float(float x), bits_of_float(x))
LANEWISE(add_words(vector a, vector b), add_i32(a.lane[i], b.lane[i]))
LANEWISE(subtract_words(vector a, vector b), subtract_i32(a.lane[i], b.lane[i]))
LANEWISE(multiply_words(vector a, vector b), multiply_i32(a.lane[i], b.lane[i]))
LANEWISE(and_words(vector a, vector b), a.lane[i] & b.lane[i])
LANEWISE(xor_words(vector a, vector b), a.lane[i] ^ b.lane[i])
LANEWISE(abs_words(vector x), abs_i32(x.lane[i]))
LANEWISE(maximum_words(vector a, vector b), maximum_i32(a.lane[i], b.lane[i]))
LANEWISE(minimum_words(vector a, vector b), minimum_i32(a.lane[i], b.lane[i]))
LANEWISE(greater_words(vector a, vector b), a.lane[i] > b.lane[i])
LANEWISE(select_words(vector truth, vector a, vector b), truth.lane[i] ? a.lane[i] : b.lane[i])
LANEWISE(shift_right_words(vector x, vector bits), x.lane[i] >> bits.lane[i])
LANEWISE(with_sign_of(vector size, vector sign), sign.lane[i] < 0 ? negate_i32(size.lane[i]) : size.lane[i])
LANEWISE(shift_left_words(vector x, vector bits), shift_left_i32(x.lane[i], bits.lane[i]))
LANEWISE(negate_words(vector x), negate_i32(x.lane[i]))
LANEWISE(leading_zeros_words(vector x), leading_zeros_i32(x.lane[i]))
LANEWISE(rounded_product(vector a, vector b), rounded_product_i32(a.lane[i], b.lane[i]))
LANEWISE(short_product_words(vector a, vector b), short_product_i32(a.lane[i], b.lane[i]))
LANEWISE(upper_product(vector a, vector b), short_product_i32(a.lane[i], b.lane[i] >> 16))
LANEWISE(shifted_product_words(vector a, vector b, vector bits), shifted_product_i32(a.lane[i], b.lane[i], bits.lane[i]))
LANEWISE(scale_down_words(vector x, vector factor, vector down), scale_down_i32(x.lane[i], factor.lane[i], down.lane[i]))
LANEWISE(doubled_high_words(vector a, vector b), (int64_t)a.lane[i] * b.lane[i] >> 31)
LANEWISE(square_of_half(vector x), multiply_i32(x.lane[i], x.lane[i]))
LANEWISE(upper_half(vector x), (uint32_t)x.lane[i] >> 16)
LANEWISE(halve_rounding_up(vector x), ((int64_t)x.lane[i] + 1) >> 1)
LANEWISE(shifted_left(vector x, int bits), (uint32_t)x.lane[i] << bits)
LANEWISE(shifted_right(vector x, int bits), x.lane[i] >> bits)
LANEWISE(high_nibbles(vector bytes), bytes.lane[i] >> 4 & 0x0F0F0F0F)
LANEWISE(rotate_lanes(vector x, int lanes), x.lane[(i + lanes) % LANES])
LANEWISE(load_lanes(const void *from, int count), i < count ? ((const unaligned_word *)from)[i] : 0)

LANEWISE(abs_floats(vector x), x.lane[i] & INT32_MAX)
LANEWISE(floats_of_words(vector x), bits_of_float((float)x.lane[i]))
LANEWISE(add_floats(vector a, vector b), bits_of_float(REAL(a) + REAL(b)))
LANEWISE(subtract_floats(vector a, vector b), bits_of_float(REAL(a) - REAL(b)))
LANEWISE(multiply_floats(vector a, vector b), bits_of_float(REAL(a) * REAL(b)))
LANEWISE(maximum_floats(vector a, vector b), bits_of_float(maximum_f32(REAL(a), REAL(b))))
LANEWISE(exp_floats(vector x), bits_of_float(exp_f32(REAL(x))))
LANEWISE(tanh_floats(vector x), bits_of_float(tanh_f32(REAL(x))))

#define BYTE_PRODUCT(bit) (int16_t)(bytes.lane[i] >> bit & 255) * (int8_t)(word >> bit)
LANEWISE(add_byte_products(vector total, vector bytes, int32_t word),
         add_i32(total.lane[i], BYTE_PRODUCT(0) + BYTE_PRODUCT(8) + BYTE_PRODUCT(16) + BYTE_PRODUCT(24)))

INLINE vector add_shifted_left(vector total, vector x, int bits) { return add_words(total, shifted_left(x, bits)); }
INLINE vector add_shifted_right(vector total, vector x, int bits) { return add_words(total, shifted_right(x, bits)); }

INLINE vector deal_bytes(vector bytes) {
    vector dealt;
    for (int i = 0; i < VECTOR_BYTES; ++i) ((int8_t *)&dealt)[i / 2 + i % 2 * VECTOR_BYTES / 2] = ((const int8_t *)&bytes)[i];
    return dealt;
}

INLINE void store_lanes(void *to, vector x, int count) {
    for (int i = 0; i < count && i < LANES; ++i) ((unaligned_word *)to)[i] = x.lane[i];
}
#endif

typedef int32_t aliased_word __attribute__((may_alias));

INLINE int32_t lane_of(const vector *x, int lane) { return ((const aliased_word *)x)[lane]; }

INLINE vector lane_numbers(void) {
    static const int32_t numbers[LANES] __attribute__((aligned(VECTOR_BYTES))) = {
        0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31};
    return *(const vector *)numbers;
}

/* a * b / 2^31. A coarse product takes half the time, and ignores the lower half of `b`. */
INLINE vector fraction_of(vector a, vector b, int is_coarse) { return is_coarse ? upper_product(a, b) : rounded_product(a, b); }

INLINE vector clamped(vector x, int32_t low, int32_t high) { return minimum_words(maximum_words(x, WORDS(low)), WORDS(high)); }

/* Lane 0 gets the sum of the first `lanes`, a power of two, and so on around the vector. */
INLINE vector sum_across(vector x, int lanes) {
    UNROLLED for (int by = LANES / 2; by > 0; by /= 2)
        if (by < lanes) x = add_words(x, rotate_lanes(x, by));
    return x;
}

/* Broadcasts the largest lane to all lanes. */
INLINE vector largest_across(vector x) {
    UNROLLED for (int by = LANES / 2; by > 0; by /= 2) x = maximum_words(x, rotate_lanes(x, by));
    return x;
}

static __attribute__((noinline, unused)) float total_of_floats(const vector *x) {
    float total = 0.0f;
    for (int i = 0; i < LANES; ++i) total += float_of_bits((uint32_t)lane_of(x, i));
    return total;
}

/* A row of floats is processed in fixed point, scaled by the biased exponent of its largest element (bits 23 to 30, and
 * at least 1). An exponent of 255 means infinity or NaN. Its power is infinite, so it propagates to the results. */
INLINE int exponent_of(int32_t size) { return maximum_i32(size >> 23, 1); }
INLINE float power_of(int exponent) { return float_of_bits((uint32_t)exponent << 23); }
INLINE float two_to_the(int power) { return power_of(power + 127); }

INLINE int exponent_of_row(const float *row, int count) {
    vector largest = WORDS(0);
    for (int i = 0; i < count; i += LANES) largest = maximum_words(largest, abs_floats(load_lanes(row + i, count - i)));
    largest = largest_across(largest);
    return exponent_of(lane_of(&largest, 0));
}

/* Returns x * 2^(bits - 1) / power_of(exponent), rounded. That is at most 2^bits, and `bits` is at most 30. */
INLINE vector to_fixed_point(vector x, vector exponent, int bits) {
    const vector size = abs_floats(x), own = maximum_words(shifted_right(size, 23), WORDS(1));
    const vector mantissa = subtract_words(add_words(size, WORDS(1 << 23)), shifted_left(own, 23));
    const vector down = minimum_words(subtract_words(add_words(exponent, WORDS(30 - bits)), own), WORDS(31));
    return with_sign_of(halve_rounding_up(shift_right_words(shifted_left(mantissa, 7), down)), x);
}
