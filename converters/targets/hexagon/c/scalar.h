/* Scalar operations, defined for every input: integers wrap, conversions saturate, and a maximum propagates NaN. */
#include <stddef.h>
#include <stdint.h>

#ifdef __OPTIMIZE__
#define INLINE static inline __attribute__((always_inline, unused))
#else /* Unoptimized, each inlined variable and vector gets its own stack slot, and a DSP thread has 16 KB. */
#define INLINE static inline __attribute__((unused))
#undef MODEL_PLAIN_C
#define MODEL_PLAIN_C
#endif
#define INFINITY_F32 __builtin_inff()
#define NAN_F32 __builtin_nanf("")

#define TRUTH uint8_t
#include "integers.h"

INTEGER_OPERATIONS(i8, int8_t, uint32_t, INT8_MIN, INT8_MAX)
INTEGER_OPERATIONS(i16, int16_t, uint32_t, INT16_MIN, INT16_MAX)
INTEGER_OPERATIONS(i32, int32_t, uint32_t, INT32_MIN, INT32_MAX)
INTEGER_OPERATIONS(i64, int64_t, uint64_t, INT64_MIN, INT64_MAX)
INTEGER_OPERATIONS(u8, uint8_t, uint32_t, 0, UINT8_MAX)
INTEGER_OPERATIONS(u16, uint16_t, uint32_t, 0, UINT16_MAX)
INTEGER_OPERATIONS(u32, uint32_t, uint32_t, 0, UINT32_MAX)
INTEGER_OPERATIONS(u64, uint64_t, uint64_t, 0, UINT64_MAX)

COMPARISONS(bool, uint8_t)
BIT_OPERATIONS(bool, uint8_t)
INLINE uint8_t not_bool(uint8_t a) { return !a; }

/* x * multiplier / 2^shift, rounded half up and saturated. TOSA's double rounding first nudges it away from zero. */
INLINE int32_t scale_nudged(int32_t x, int32_t multiplier, int32_t shift, int32_t nudge) {
    const int64_t scaled = add_i64(shift_right_i64((int64_t)x * multiplier + nudge, shift - 1), 1) >> 1;
    return (int32_t)minimum_i64(maximum_i64(scaled, INT32_MIN), INT32_MAX);
}
INLINE int32_t scale_i32(int32_t x, int32_t multiplier, int32_t shift) { return scale_nudged(x, multiplier, shift, 0); }
INLINE int32_t scale_twice_i32(int32_t x, int32_t multiplier, int32_t shift) {
    return scale_nudged(x, multiplier, shift, shift < 32 ? 0 : x < 0 ? -(1 << 30) : 1 << 30);
}
INLINE int32_t scale_down_i32(int32_t x, int32_t multiplier, int32_t down) {
    return (int32_t)((((int64_t)x * multiplier >> (31 + down)) + 1) >> 1);
}
INLINE int32_t scale_down_twice_i32(int32_t x, int32_t multiplier, int32_t down) {
    return (int32_t)(((((int64_t)x * multiplier + (x < 0 ? -(1 << 30) : 1 << 30)) >> (31 + down)) + 1) >> 1);
}
INLINE int32_t shifted_product_i32(int32_t a, int32_t b, int32_t shift) { return (int32_t)((((int64_t)a * b >> (shift - 1)) + 1) >> 1); }
INLINE int32_t short_product_i32(int32_t a, int32_t b) { return (int32_t)((int64_t)a * (int16_t)b >> 15); }
INLINE int32_t rounded_product_i32(int32_t a, int32_t b) { return (int32_t)minimum_i64(((int64_t)a * b + (1 << 30)) >> 31, INT32_MAX); }
INLINE int32_t leading_zeros_i32(int32_t x) { return x ? __builtin_clz((uint32_t)x) : 32; }

typedef union {
    float real;
    uint32_t bits;
} float_bits;
INLINE uint32_t bits_of_float(float x) { return (float_bits){.real = x}.bits; }
INLINE float float_of_bits(uint32_t bits) { return (float_bits){.bits = bits}.real; }

/* These need logf, sinf, cosf, sqrtf, floorf, ceilf, fmodf, fminf and fmaxf at link time. */
#ifdef __hexagon__
/* LLVM turns `a > b ? a : b` into sfmax, which drops a NaN. It leaves the intrinsics alone. */
INLINE uint8_t equal_f32(float a, float b) { return a == b; }
INLINE uint8_t greater_f32(float a, float b) { return __builtin_HEXAGON_F2_sfcmpgt(a, b) != 0; }
INLINE uint8_t greater_equal_f32(float a, float b) { return __builtin_HEXAGON_F2_sfcmpge(a, b) != 0; }
#else
COMPARISONS(f32, float)
#endif
INLINE float negate_f32(float x) { return -x; }
INLINE float abs_f32(float x) { return __builtin_fabsf(x); }
INLINE float floor_f32(float x) { return __builtin_floorf(x); }
INLINE float ceil_f32(float x) { return __builtin_ceilf(x); }
INLINE float log_f32(float x) { return __builtin_logf(x); }
INLINE float sin_f32(float x) { return __builtin_sinf(x); }
INLINE float cos_f32(float x) { return __builtin_cosf(x); }
INLINE float sqrt_f32(float x) { return __builtin_sqrtf(x); }
INLINE float remainder_f32(float a, float b) { return __builtin_fmodf(a, b); }
INLINE float reciprocal_f32(float x) { return 1.0f / x; }
INLINE float rsqrt_f32(float x) { return 1.0f / sqrt_f32(x); }
INLINE float maximum_f32(float a, float b) { return __builtin_isunordered(a, b) ? NAN_F32 : a > b ? a : b; }
INLINE float minimum_f32(float a, float b) { return __builtin_isunordered(a, b) ? NAN_F32 : a < b ? a : b; }

/* Adding 2^23 leaves no bits for a fraction. Do not build with -ffast-math, which would cancel it. */
INLINE float round_even_f32(float x) {
    const float size = abs_f32(x), rounded = __builtin_copysignf((size + 8388608.0f) - 8388608.0f, x);
    return size < 8388608.0f ? rounded : x;
}

/* Rounds half to even, within 2^17 of zero; NaN becomes the lowest. After the addition, the low bits are the integer. */
INLINE int32_t steps_f32(float x) {
    return (int32_t)bits_of_float(__builtin_fminf(__builtin_fmaxf(x, -131072.0f), 131072.0f) + 12582912.0f) - 0x4B400000;
}

#define EXP_LIMIT 104.0f      /* Beyond it, the result is 0 or infinite. */
#define EXP_LOG2_E 1549082005 /* With 30 bits of fraction. */
/* A polynomial fitted to 2^f from 0 to 1, with 29 bits of fraction. The highest power comes first. */
#define EXP_TERMS 7
#define EXP_FACTORS 116039, 669335, 5194514, 29788400, 128972137, 372130485, 536870912

/* Computes e^x as 2^(n + f), to within one ULP. It works in integers, so that HVX can give the same bits. */
INLINE float exp_f32(float x) {
    const int32_t fixed = (int32_t)(((uint32_t)(__builtin_fminf(abs_f32(x), EXP_LIMIT) * 0x1p25f) + 1) >> 1);
    const int64_t power = (int64_t)(x < 0.0f ? -fixed : fixed) * EXP_LOG2_E;
    const int32_t fraction = (int32_t)(power >> 23 & INT32_MAX), field = (int32_t)(power >> 54) + 126, factors[] = {EXP_FACTORS};
    int32_t mantissa = factors[0];
    for (int i = 1; i < EXP_TERMS; ++i) mantissa = (int32_t)((int64_t)mantissa * fraction >> 31) + factors[i];
    const uint32_t rounded = (uint32_t)((mantissa >> minimum_i32(5 - minimum_i32(field, 0), 31)) + 1) >> 1;
    const uint32_t size = ((uint32_t)minimum_i32(maximum_i32(field, 0), 254) << 23) + rounded;
    return __builtin_isunordered(x, x) ? x : float_of_bits(minimum_u32(size, 0x7F800000));
}

INLINE float sigmoid_f32(float x) { return 1.0f / (1.0f + exp_f32(-x)); }

INLINE float tanh_f32(float x) {
    const float square = x * x;
    if (square < 0.04f) return x * (1.0f + square * (-1.0f / 3 + square * (2.0f / 15 - square * (17.0f / 315))));
    return __builtin_copysignf(1.0f - 2.0f / (exp_f32(2.0f * abs_f32(x)) + 1.0f), x);
}

INLINE float power_f32(float x, float y) {
    const int is_whole = floor_f32(y) == y;
    if (is_whole && abs_f32(y) <= 64.0f) { /* Squaring keeps integer results exact. */
        float result = 1.0f;
        for (int bits = (int)abs_f32(y); bits; bits >>= 1, x *= x) result *= bits & 1 ? x : 1.0f;
        return y < 0.0f ? 1.0f / result : result;
    }
    const float size = abs_f32(x) == 1.0f ? 1.0f : exp_f32(y * log_f32(abs_f32(x)));
    if (!(x < 0.0f)) return size;
    return !is_whole ? NAN_F32 : floor_f32(y * 0.5f) * 2.0f == y ? size : -size;
}
