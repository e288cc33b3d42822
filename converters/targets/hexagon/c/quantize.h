/* Quantizes floats to bytes with one scale. HVX multiplies by the reciprocal, and divides only near a rounding tie. */
#include "floats.h"

typedef struct {
    int count;
    int zero_flip, flip; /* 0x80 for a zero point, or a result, of uint8. */
} quantize_shape;

static __attribute__((noinline, unused)) void quantize_one_by_one(const float *restrict in, int8_t *restrict out,
                                                                  int count, float scale, int zero, int flip) {
    for (int i = 0; i < count; ++i)
        out[i] = (int8_t)(minimum_i32(maximum_i32(steps_f32(in[i] / scale) + zero, INT8_MIN), INT8_MAX) ^ flip);
}

#if USE_HVX
/* A quotient gets 20 bits of fraction, of which the last two may be off. A float division below 512 rounds by up to
 * 16 of those units. So one that is 32 or more from a half rounds to the same whole number both ways. */
#define STEP_BITS 20
#define STEP_MARGIN 32

/* Computes |x| / scale as mantissa * reciprocal / 2^31 >> (point - exponent). Lanes that need a division turn negative
 * in `doubt`. */
INLINE vector quantize_words(vector bits, vector reciprocal, vector point, vector *doubt) {
    const vector size = bits & 0x7FFFFFFF, mantissa = HVX(vlsrw)(HVX(vaslw)(bits, 8) | INT32_MIN, 1);
    const vector product = HVX(vmpyowh_sacc)(HVX(vmpyewuh)(mantissa, reciprocal), mantissa, reciprocal);
    const vector shift = HVX(vminw)(HVX(vmaxw)(point - HVX(vlsrw)(size, 23), HVX(vd0)()), HVX(lvsplatw)(31));
    const vector fixed = HVX(vaddw)(HVX(vasrwv)(product, shift), HVX(lvsplatw)((1 << (STEP_BITS - 1)) + STEP_MARGIN));
    const vector near_half = (fixed & ((1 << STEP_BITS) - 1)) - 2 * STEP_MARGIN, not_a_number = 0x7F800000 - size;
    const vector steps = HVX(vlsrw)(fixed, STEP_BITS), sign = HVX(vasrw)(bits, 31);
    *doubt |= near_half | not_a_number;
    return (steps ^ sign) - sign;
}

static __attribute__((noinline, unused)) vector quantize_by_division(const float *in, float scale, int zero) {
    vector words[4];
    AS_WRITTEN for (int q = 0; q < 4; ++q) words[q] = add_words(steps_floats(divide_floats(load(in + 32 * q), splat_float(scale))), WORDS(zero));
    return pack_bytes(words, 4, (output_grid){.low = INT8_MIN, .high = INT8_MAX});
}

INLINE int any_negative(vector words) {
    UNROLLED for (int bytes = VECTOR_BYTES / 2; bytes >= 4; bytes /= 2) words |= HVX(vror)(words, bytes);
    return words[0] < 0;
}
#endif

INLINE void quantize(const float *restrict in, const float *scale, const void *zero_point, void *result, share part, quantize_shape s) {
    const int zero = (int8_t)(*(const int8_t *)zero_point ^ s.zero_flip);
    int8_t *restrict out = result;
    const range own = range_of_part(s.count, VECTOR_BYTES, part);
    int done = own.first;
#if USE_HVX
    const uint32_t bits = bits_of_float(*scale), exponent = bits >> 23; /* A negative scale gives over 255. */
    if (exponent >= 32 && exponent <= 224) { /* Then a denormal rounds to 0, and infinity saturates. */
        const uint64_t inverse = ((uint64_t)1 << 54) / ((bits & 0x7FFFFF) | 0x800000);
        const vector reciprocal = HVX(lvsplatw)(inverse > INT32_MAX ? INT32_MAX : (int32_t)inverse);
        const vector point = HVX(lvsplatw)((int)exponent + 30 - STEP_BITS);
        for (; done + VECTOR_BYTES <= own.end; done += VECTOR_BYTES) {
            vector doubt = HVX(vd0)(), halves[2];
            UNROLLED for (int half = 0; half < 2; ++half) {
                const vector first = quantize_words(load(in + done + 64 * half), reciprocal, point, &doubt);
                const vector second = quantize_words(load(in + done + 64 * half + 32), reciprocal, point, &doubt);
                halves[half] = HVX(vaddh)(HVX(vpackwh_sat)(second, first), HVX(lvsplath)(zero));
            }
            vector bytes = HVX(vpackhb_sat)(halves[1], halves[0]);
            if (__builtin_expect(any_negative(doubt), 0)) bytes = quantize_by_division(in + done, *scale, zero);
            store(out + done, flip_bytes(bytes, s.flip));
        }
    }
#endif
    quantize_one_by_one(in + done, out + done, own.end - done, *scale, zero, s.flip);
}
