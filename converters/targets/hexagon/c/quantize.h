/* Quantizes floats to 8 or 16 bits with one scale. HVX multiplies by the reciprocal, and divides only near a rounding tie. */
#include "floats.h"

typedef struct {
    int count;
    int item;            /* The bytes of a result. */
    int zero_flip, flip; /* 0x80 for a zero point, or a result, of uint8. */
} quantize_shape;

static __attribute__((noinline, unused)) void quantize_one_by_one(const float *restrict in, void *restrict out, range own,
                                                                  float scale, int zero, int item, int flip) {
    const int high = item == 1 ? INT8_MAX : INT16_MAX;
    for (int i = own.first; i < own.end; ++i) {
        const int32_t stored = minimum_i32(maximum_i32(steps_f32(in[i] / scale) + zero, -high - 1), high);
        if (item == 1) ((int8_t *)out)[i] = (int8_t)(stored ^ flip);
        else ((int16_t *)out)[i] = (int16_t)stored;
    }
}

#if USE_HVX
/* Computes |x| / scale as mantissa * reciprocal / 2^31 >> (point - exponent), with `bits` fractional bits. The last two
 * of those may be off, and a float division rounds by up to 2^-24 of its result. So a quotient that is further than
 * both from a half rounds to the same whole number both ways. The other lanes turn negative in `doubt`. */
INLINE vector quantize_words(vector x, vector reciprocal, vector point, int bits, vector *doubt) {
    const vector size = x & 0x7FFFFFFF, mantissa = HVX(vlsrw)(HVX(vaslw)(x, 8) | INT32_MIN, 1);
    const vector product = HVX(vmpyowh_sacc)(HVX(vmpyewuh)(mantissa, reciprocal), mantissa, reciprocal);
    const vector shift = HVX(vminw)(HVX(vmaxw)(point - HVX(vlsrw)(size, 23), HVX(vd0)()), HVX(lvsplatw)(31));
    const vector quotient = HVX(vasrwv)(product, shift);
    /* A byte saturates from 2^28 on, and with its 20 bits a fixed margin is seldom hit. */
    const vector margin = bits == 20 ? WORDS(32) : HVX(vasrw_acc)(WORDS(5), quotient, 24);
    const vector fixed = HVX(vaddw)(quotient, HVX(vaddw)(margin, WORDS(1 << (bits - 1))));
    const vector near_half = (fixed & ((1 << bits) - 1)) - HVX(vaddw)(margin, margin), not_a_number = 0x7F800000 - size;
    const vector steps = HVX(vlsrw)(fixed, bits), sign = HVX(vasrw)(x, 31);
    *doubt |= near_half | not_a_number;
    return (steps ^ sign) - sign;
}

INLINE vector saturated(const vector words[], int item) {
    return item == 1 ? limited_bytes(words, 4, INT8_MIN, INT8_MAX) : limited_halves(words, 2, INT16_MIN, INT16_MAX);
}

static __attribute__((noinline, unused)) vector quantize_by_division(const float *in, float scale, int zero, int item) {
    vector words[4];
    AS_WRITTEN for (int q = 0; q < 4 / item; ++q) words[q] = add_words(steps_floats(divide_floats(load(in + 32 * q), splat_float(scale))), WORDS(zero));
    return saturated(words, item);
}

INLINE int any_negative(vector words) {
    UNROLLED for (int bytes = VECTOR_BYTES / 2; bytes >= 4; bytes /= 2) words |= HVX(vror)(words, bytes);
    return words[0] < 0;
}
#endif

INLINE void quantize(const float *restrict in, const float *scale, const void *zero_point, void *result, share part, quantize_shape s) {
    const int zero = s.item == 1 ? (int8_t)(*(const int8_t *)zero_point ^ s.zero_flip) : *(const int16_t *)zero_point;
    range own = range_of_part(s.count, VECTOR_BYTES, part);
#if USE_HVX
    int8_t *restrict out = result;
    const uint32_t bits = bits_of_float(*scale), exponent = bits >> 23; /* A negative scale gives over 255. */
    if (exponent >= 32 && exponent <= 224) { /* Then a denormal rounds to 0, and infinity saturates. */
        const uint64_t inverse = ((uint64_t)1 << 54) / ((bits & 0x7FFFFF) | 0x800000);
        const int fraction_bits = s.item == 1 ? 20 : 13;
        const vector reciprocal = WORDS(inverse > INT32_MAX ? INT32_MAX : (int32_t)inverse), point = WORDS((int)exponent + 30 - fraction_bits);
        for (; own.first + VECTOR_BYTES <= own.end; own.first += VECTOR_BYTES) {
            vector doubt = HVX(vd0)(), words[4], stored[2];
            EACH4(words[q] = add_words(quantize_words(load(in + own.first + 32 * q), reciprocal, point, fraction_bits, &doubt), WORDS(zero)))
            EACH2(if (q < s.item) stored[q] = saturated(words + 2 * q, s.item))
            if (__builtin_expect(any_negative(doubt), 0)) {
                EACH2(if (q < s.item) stored[q] = quantize_by_division(in + own.first + 64 * q, *scale, zero, s.item))
            }
            EACH2(if (q < s.item) store(out + own.first * s.item + q * VECTOR_BYTES, flip_bytes(stored[q], s.flip)))
        }
    }
#endif
    quantize_one_by_one(in, result, own, *scale, zero, s.item, s.flip);
}
