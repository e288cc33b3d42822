/* The operations of scalar.h on 32 lanes of words. A bool is 0 or 1. */
#include "scaling.h"

#if USE_HVX
#define WORDS(x) HVX(lvsplatw)((int32_t)(x))
#define WHERE_GREATER(a, b, then, otherwise) HVX(vmux)(HVX(vgtw)(a, b), then, otherwise)
#define WHERE_EQUAL(a, b, then, otherwise) HVX(vmux)(HVX(veqw)(a, b), then, otherwise)

/* A narrow integer's upper bits are undefined until an operation needs them. These extend it. */
INLINE vector extend_i8(vector x) { return HVX(vasrw)(HVX(vaslw)(x, 24), 24); }
INLINE vector extend_i16(vector x) { return HVX(vasrw)(HVX(vaslw)(x, 16), 16); }
INLINE vector extend_u8(vector x) { return HVX(vand)(x, WORDS(UINT8_MAX)); }
INLINE vector extend_u16(vector x) { return HVX(vand)(x, WORDS(UINT16_MAX)); }

INLINE vector add_words(vector a, vector b) { return HVX(vaddw)(a, b); }
INLINE vector subtract_words(vector a, vector b) { return HVX(vsubw)(a, b); }
INLINE vector multiply_words(vector a, vector b) { return HVX(vmpyiewuh_acc)(HVX(vmpyieoh)(a, b), a, b); }
INLINE vector negate_words(vector x) { return HVX(vsubw)(WORDS(0), x); }
INLINE vector abs_words(vector x) { return HVX(vabsw)(x); }
INLINE vector and_words(vector a, vector b) { return HVX(vand)(a, b); }
INLINE vector or_words(vector a, vector b) { return HVX(vor)(a, b); }
INLINE vector xor_words(vector a, vector b) { return HVX(vxor)(a, b); }
INLINE vector not_words(vector x) { return HVX(vnot)(x); }
INLINE vector maximum_words(vector a, vector b) { return HVX(vmaxw)(a, b); }
INLINE vector minimum_words(vector a, vector b) { return HVX(vminw)(a, b); }
INLINE vector equal_words(vector a, vector b) { return HVX(vandqrt)(HVX(veqw)(a, b), 1); }
INLINE vector greater_words(vector a, vector b) { return HVX(vandqrt)(HVX(vgtw)(a, b), 1); }
INLINE vector greater_equal_words(vector a, vector b) { return HVX(vandnqrt)(HVX(vgtw)(b, a), 1); }
INLINE vector select_words(vector truth, vector a, vector b) { return WHERE_EQUAL(truth, WORDS(0), b, a); }
INLINE vector truth_of_words(vector x) { return HVX(vandnqrt)(HVX(veqw)(x, WORDS(0)), 1); }
INLINE vector leading_zeros_words(vector x) { return HVX(vcl0w)(x); }

/* The amounts are below 32. */
INLINE vector shift_left_words(vector x, vector amount) { return HVX(vaslwv)(x, amount); }
INLINE vector shift_right_words(vector x, vector amount) { return HVX(vasrwv)(x, amount); }

INLINE vector shift_right_unsigned(vector x, vector amount) { return HVX(vlsrwv)(x, amount); }
INLINE vector greater_unsigned(vector a, vector b) { return HVX(vandqrt)(HVX(vgtuw)(a, b), 1); }
INLINE vector greater_equal_unsigned(vector a, vector b) { return HVX(vandnqrt)(HVX(vgtuw)(b, a), 1); }
INLINE vector maximum_unsigned(vector a, vector b) { return HVX(vmux)(HVX(vgtuw)(a, b), a, b); }
INLINE vector minimum_unsigned(vector a, vector b) { return HVX(vmux)(HVX(vgtuw)(a, b), b, a); }

/* Negates the lanes where `sign` is negative. */
INLINE vector with_sign_of(vector size, vector sign) { return WHERE_GREATER(WORDS(0), sign, negate_words(size), size); }

/* Long division, which shifts the dividend out of a word as it shifts the quotient in. */
static __attribute__((noinline, const, unused)) vector divide_words(vector a, vector b) {
    const vector divisor = abs_words(b);
    vector bits = abs_words(a), rest = WORDS(0);
    for (int i = 0; i < 32; ++i) {
        rest = HVX(vaslw_acc)(HVX(vlsrw)(bits, 31), rest, 1);
        bits = HVX(vaslw_acc)(greater_equal_unsigned(rest, divisor), bits, 1);
        rest = HVX(vmux)(HVX(vgtuw)(divisor, rest), rest, subtract_words(rest, divisor));
    }
    return WHERE_EQUAL(b, WORDS(0), b, with_sign_of(bits, xor_words(a, b)));
}

INLINE vector remainder_words(vector a, vector b) { return subtract_words(a, multiply_words(divide_words(a, b), b)); }

INLINE vector scale_down_words(vector x, vector multiplier, vector down) {
    return HVX(vavgwrnd)(HVX(vasrwv)(high_product(x, multiplier, ROUND_ONCE), down), WORDS(0));
}

INLINE vector scale_down_twice_words(vector x, vector multiplier, vector down) {
    return HVX(vavgwrnd)(HVX(vasrwv)(high_product(x, multiplier, ROUND_TWICE), down), WORDS(0));
}

/* a * b / 2^15, rounded down. The first takes the upper half of `b`, and the second the lower. */
INLINE vector upper_product(vector a, vector b) { return HVX(vmpyowh)(a, b); }
INLINE vector short_product_words(vector a, vector b) { return upper_product(a, HVX(vaslw)(b, 16)); }

/* a * b / 2^31, rounded half up. */
INLINE vector rounded_product_words(vector a, vector b) { return HVX(vmpyowh_rnd_sacc)(HVX(vmpyewuh)(a, b), a, b); }

INLINE vector_pair long_product(vector a, vector b) { return HVX(vmpyowh_64_acc)(HVX(vmpyewuh_64)(a, b), a, b); }

INLINE vector shifted_product_words(vector a, vector b, vector shift) {
    const vector_pair product = long_product(a, b);
    const vector low = HVX(vavgwrnd)(HVX(vlsrwv)(HVX(lo)(product), subtract_words(shift, WORDS(1))), WORDS(0));
    return add_words(HVX(vaslwv)(HVX(hi)(product), subtract_words(WORDS(32), shift)), low);
}

/* These serve nests that only move and compare elements, which keep their own width. */
INLINE vector maximum_of_i8(vector a, vector b) { return HVX(vmaxb)(a, b); }
INLINE vector minimum_of_i8(vector a, vector b) { return HVX(vminb)(a, b); }
INLINE vector maximum_of_u8(vector a, vector b) { return HVX(vmaxub)(a, b); }
INLINE vector minimum_of_u8(vector a, vector b) { return HVX(vminub)(a, b); }
INLINE vector maximum_of_i16(vector a, vector b) { return HVX(vmaxh)(a, b); }
INLINE vector minimum_of_i16(vector a, vector b) { return HVX(vminh)(a, b); }
INLINE vector maximum_of_u16(vector a, vector b) { return HVX(vmaxuh)(a, b); }
INLINE vector minimum_of_u16(vector a, vector b) { return HVX(vminuh)(a, b); }
#endif
