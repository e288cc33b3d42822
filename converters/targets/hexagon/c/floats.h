/* The float operations of scalar.h in integer HVX, rounded as IEEE 754 says. Only a NaN's bits may differ. */
#include "lanes.h"

#if USE_HVX
#define INFINITY_BITS WORDS(0x7F800000)
#define NAN_BITS WORDS(0x7FC00000)

INLINE vector splat_float(float x) { return WORDS(bits_of_float(x)); }
INLINE vector abs_floats(vector x) { return and_words(x, WORDS(INT32_MAX)); }
INLINE vector negate_floats(vector x) { return xor_words(x, WORDS(INT32_MIN)); }
INLINE vector sign_of_floats(vector x) { return and_words(x, WORDS(INT32_MIN)); }

/* A magnitude ("size") is mantissa * 2^(exponent - 150). */
typedef struct {
    vector mantissa, exponent;
} unpacked;

INLINE unpacked unpack(vector size) {
    const vector exponent = maximum_words(HVX(vlsrw)(size, 23), WORDS(1));
    return (unpacked){subtract_words(add_words(size, WORDS(1 << 23)), HVX(vaslw)(exponent, 23)), exponent};
}

/* Unpacks and normalizes, with the mantissa's top bit at bit 30. */
INLINE unpacked unpack_to_top(vector size) {
    const unpacked x = unpack(size);
    const vector spare = HVX(vnormamtw)(x.mantissa);
    return (unpacked){HVX(vaslwv)(x.mantissa, spare), subtract_words(x.exponent, spare)};
}

/* Sets the sticky bit if any bits were shifted out, which is all that rounding needs to know of them. */
INLINE vector sticky(vector bits, vector kept, vector whole) { return or_words(bits, HVX(vandnqrt)(HVX(veqw)(kept, whole), 1)); }

/* Returns the float nearest to mantissa * 2^(exponent - 156). The exponent may be negative only with `underflows`. */
INLINE vector nearest_float(vector mantissa, vector exponent, int underflows) {
    vector left = minimum_words(HVX(vnormamtw)(mantissa), exponent);
    const vector field = minimum_words(subtract_words(exponent, left), WORDS(254));
    if (underflows) left = maximum_words(left, WORDS(-31));
    vector top = HVX(vaslwv)(mantissa, left);
    if (underflows) top = sticky(top, HVX(vasrwv)(top, left), mantissa);
    const vector odd = and_words(HVX(vlsrw)(top, 7), WORDS(1));
    const vector rounded = HVX(vlsrw)(add_words(add_words(top, WORDS(0x3F)), odd), 7);
    const vector size = minimum_words(HVX(vaddwsat)(HVX(vaslw)(field, 23), rounded), INFINITY_BITS);
    return WHERE_EQUAL(mantissa, WORDS(0), mantissa, size);
}

INLINE vector add_floats(vector a, vector b) {
    const vector large = maximum_words(abs_floats(a), abs_floats(b)), small = minimum_words(abs_floats(a), abs_floats(b));
    const unpacked x = unpack(large), y = unpack(small);
    const vector gap = minimum_words(subtract_words(x.exponent, y.exponent), WORDS(31)), other = HVX(vaslw)(y.mantissa, 6);
    const vector kept = HVX(vasrwv)(other, gap), term = sticky(kept, HVX(vaslwv)(kept, gap), other);
    const vector sum = HVX(vaslw_acc)(with_sign_of(term, xor_words(a, b)), x.mantissa, 6);
    const vector beyond = WHERE_EQUAL(sum, WORDS(0), NAN_BITS, large); /* Infinities of both signs cancel. */
    const vector size = WHERE_GREATER(INFINITY_BITS, large, nearest_float(sum, x.exponent, 0), beyond);
    const vector sign = WHERE_EQUAL(large, small, and_words(a, b), WHERE_EQUAL(large, abs_floats(a), a, b));
    return or_words(size, sign_of_floats(sign));
}

INLINE vector subtract_floats(vector a, vector b) { return add_floats(a, negate_floats(b)); }

INLINE vector multiply_floats(vector a, vector b) {
    const vector large = maximum_words(abs_floats(a), abs_floats(b)), small = minimum_words(abs_floats(a), abs_floats(b));
    const unpacked x = unpack_to_top(abs_floats(a)), y = unpack_to_top(abs_floats(b));
    const vector_pair product = long_product(x.mantissa, y.mantissa);
    const vector exponent = add_words(x.exponent, subtract_words(y.exponent, WORDS(112)));
    const vector size = nearest_float(sticky(HVX(hi)(product), HVX(lo)(product), WORDS(0)), exponent, 1);
    const vector beyond = WHERE_EQUAL(small, WORDS(0), NAN_BITS, large);
    return or_words(WHERE_GREATER(INFINITY_BITS, large, size, beyond), sign_of_floats(xor_words(a, b)));
}

/* Returns 2^60 / x to within 2, for an x whose top bit is bit 30, by three Newton steps from 48/17 - 32/17 x. */
INLINE vector inverse_of_mantissa(vector x) {
    vector inverse = subtract_words(WORDS(1515870810), high_product(x, WORDS(1010580540), ROUND_ONCE));
    UNROLLED for (int step = 0; step < 3; ++step) {
        const vector shortfall = subtract_words(WORDS(1 << 29), high_product(x, inverse, ROUND_ONCE));
        inverse = add_words(inverse, high_product(inverse, HVX(vaslw)(shortfall, 2), ROUND_ONCE));
    }
    return inverse;
}

/* A quotient with 26 bits of fraction comes out right or one too low, and its remainder tells which. */
INLINE vector divide_floats(vector a, vector b) {
    const vector above = abs_floats(a), below = abs_floats(b);
    const unpacked x = unpack_to_top(above), y = unpack_to_top(below);
    const vector rough = high_product(x.mantissa, inverse_of_mantissa(y.mantissa), ROUND_ONCE);
    const vector low = HVX(vasrw)(subtract_words(rough, WORDS(3)), 3), divisor = HVX(vlsrw)(y.mantissa, 7);
    const vector rest = subtract_words(HVX(vaslw)(x.mantissa, 19), multiply_words(low, divisor));
    const vector quotient = add_words(low, greater_equal_words(rest, divisor));
    const vector mantissa = sticky(HVX(vaslw)(quotient, 1), rest, WHERE_GREATER(divisor, rest, WORDS(0), divisor));
    vector size = nearest_float(mantissa, add_words(x.exponent, subtract_words(WORDS(129), y.exponent)), 1);
    const vector zero_by_zero = WHERE_EQUAL(above, WORDS(0), NAN_BITS, INFINITY_BITS);
    size = WHERE_EQUAL(below, INFINITY_BITS, WORDS(0), WHERE_EQUAL(below, WORDS(0), zero_by_zero, size));
    size = WHERE_GREATER(INFINITY_BITS, above, size, WHERE_EQUAL(below, INFINITY_BITS, NAN_BITS, above));
    return or_words(WHERE_GREATER(below, INFINITY_BITS, below, size), sign_of_floats(xor_words(a, b)));
}

INLINE vector reciprocal_floats(vector x) { return divide_floats(splat_float(1.0f), x); }

/* Returns an integer that compares as the float does. */
INLINE vector rank_of(vector x) { return with_sign_of(abs_floats(x), x); }

INLINE vector unless_nan(vector a, vector b, vector result, vector otherwise) {
    return WHERE_GREATER(maximum_words(abs_floats(a), abs_floats(b)), INFINITY_BITS, otherwise, result);
}

INLINE vector equal_floats(vector a, vector b) { return unless_nan(a, b, equal_words(rank_of(a), rank_of(b)), WORDS(0)); }
INLINE vector greater_floats(vector a, vector b) { return unless_nan(a, b, greater_words(rank_of(a), rank_of(b)), WORDS(0)); }
INLINE vector greater_equal_floats(vector a, vector b) { return unless_nan(a, b, greater_equal_words(rank_of(a), rank_of(b)), WORDS(0)); }

/* As integers, floats are in order unless both are negative, and then in reverse. */
INLINE vector maximum_floats(vector a, vector b) {
    return unless_nan(a, b, WHERE_GREATER(WORDS(0), and_words(a, b), minimum_words(a, b), maximum_words(a, b)), NAN_BITS);
}

INLINE vector minimum_floats(vector a, vector b) {
    return unless_nan(a, b, WHERE_GREATER(WORDS(0), and_words(a, b), maximum_words(a, b), minimum_words(a, b)), NAN_BITS);
}

INLINE vector floats_of_words(vector x) { return or_words(nearest_float(HVX(vabsw_sat)(x), WORDS(156), 0), sign_of_floats(x)); }

INLINE vector top_bits_of(vector size) { return or_words(HVX(vaslw)(size, 8), WORDS(INT32_MIN)); }

/* Returns size * 2^point, rounded down, for an unsigned result below 2^32. */
INLINE vector fixed_point(vector size, int point) {
    const vector down = subtract_words(WORDS(158 - point), HVX(vlsrw)(size, 23));
    return WHERE_GREATER(down, WORDS(31), WORDS(0), HVX(vlsrwv)(top_bits_of(size), down));
}

/* Rounds toward zero and saturates. NaN gives 0. */
INLINE vector words_of_floats(vector x) {
    const vector size = abs_floats(x), limit = xor_words(WORDS(INT32_MAX), HVX(vasrw)(x, 31));
    const vector whole = WHERE_GREATER(splat_float(0x1p31f), size, with_sign_of(fixed_point(size, 0), x), limit);
    return unless_nan(x, x, whole, WORDS(0));
}

/* Rounds half to even, for a size below 2^29. */
INLINE vector nearest_word(vector size) {
    const vector down = minimum_words(subtract_words(WORDS(156), HVX(vlsrw)(size, 23)), WORDS(31));
    const vector bits = HVX(vlsrw)(top_bits_of(size), 2), odd = and_words(HVX(vlsrwv)(bits, down), WORDS(1));
    const vector under_half = HVX(vlsrwv)(WORDS(INT32_MAX), subtract_words(WORDS(32), down));
    return HVX(vlsrwv)(add_words(add_words(bits, under_half), odd), down);
}

INLINE vector steps_floats(vector x) {
    const vector steps = nearest_word(minimum_words(abs_floats(x), splat_float(131072.0f)));
    return unless_nan(x, x, with_sign_of(steps, x), WORDS(-131072));
}

INLINE vector round_even_floats(vector x) {
    const vector rounded = or_words(nearest_float(nearest_word(abs_floats(x)), WORDS(156), 0), sign_of_floats(x));
    return WHERE_GREATER(splat_float(0x1p23f), abs_floats(x), rounded, x);
}

INLINE vector exp_floats(vector x) {
    const vector finer = fixed_point(minimum_words(abs_floats(x), splat_float(EXP_LIMIT)), 25);
    const vector fixed = with_sign_of(HVX(vlsrw)(add_words(finer, WORDS(1)), 1), x);
    const vector_pair power = long_product(fixed, WORDS(EXP_LOG2_E));
    const vector fraction = abs_floats(HVX(vaslw_acc)(HVX(vlsrw)(HVX(lo)(power), 23), HVX(hi)(power), 9));
    const int32_t factors[] = {EXP_FACTORS};
    vector mantissa = WORDS(factors[0]);
    UNROLLED for (int i = 1; i < EXP_TERMS; ++i) mantissa = add_words(high_product(mantissa, fraction, ROUND_ONCE), WORDS(factors[i]));
    const vector field = add_words(HVX(vasrw)(HVX(hi)(power), 22), WORDS(126));
    const vector down = minimum_words(subtract_words(WORDS(5), minimum_words(field, WORDS(0))), WORDS(31));
    const vector exponent = HVX(vaslw)(minimum_words(maximum_words(field, WORDS(0)), WORDS(254)), 23);
    const vector size = HVX(vaddwsat)(exponent, HVX(vavgwrnd)(HVX(vasrwv)(mantissa, down), WORDS(0)));
    return unless_nan(x, x, minimum_words(size, INFINITY_BITS), x);
}

INLINE vector sigmoid_floats(vector x) { return reciprocal_floats(add_floats(exp_floats(negate_floats(x)), splat_float(1.0f))); }

INLINE vector tanh_floats(vector x) {
    const vector one = splat_float(1.0f), two = splat_float(2.0f), square = multiply_floats(x, x);
    vector series = subtract_floats(splat_float(2.0f / 15), multiply_floats(square, splat_float(17.0f / 315)));
    series = add_floats(one, multiply_floats(square, add_floats(splat_float(-1.0f / 3), multiply_floats(square, series))));
    const vector far = subtract_floats(one, divide_floats(two, add_floats(exp_floats(multiply_floats(two, abs_floats(x))), one)));
    return WHERE_GREATER(splat_float(0.04f), abs_floats(square), multiply_floats(x, series), or_words(far, sign_of_floats(x)));
}
#endif
