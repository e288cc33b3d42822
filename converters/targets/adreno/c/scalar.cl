/* Scalar operations, defined for every input: integers wrap, conversions saturate, and a maximum propagates NaN.
 * Built-ins are called through typed functions, so no call is ambiguous. */
#pragma OPENCL FP_CONTRACT OFF

#define INLINE static inline
#define TRUTH uchar
#define INFINITY_F32 INFINITY
#define NAN_F32 NAN

/* model.c builds a few kernels at a time. Without its options, all are built. */
#ifdef END_KERNEL
#define IS_BUILT(number) (FIRST_KERNEL <= number && number < END_KERNEL)
#else
#define IS_BUILT(number) 1
#endif

constant sampler_t ZERO_BORDER = CLK_NORMALIZED_COORDS_FALSE | CLK_ADDRESS_CLAMP | CLK_FILTER_NEAREST;

#include "integers.h"
INTEGER_OPERATIONS(i8, char, uint, SCHAR_MIN, SCHAR_MAX)
INTEGER_OPERATIONS(i16, short, uint, SHRT_MIN, SHRT_MAX)
INTEGER_OPERATIONS(i32, int, uint, INT_MIN, INT_MAX)
INTEGER_OPERATIONS(i64, long, ulong, LONG_MIN, LONG_MAX)
INTEGER_OPERATIONS(u8, uchar, uint, 0, UCHAR_MAX)
INTEGER_OPERATIONS(u16, ushort, uint, 0, USHRT_MAX)
INTEGER_OPERATIONS(u32, uint, uint, 0, UINT_MAX)
INTEGER_OPERATIONS(u64, ulong, ulong, 0, ULONG_MAX)

COMPARISONS(bool, uchar)
BIT_OPERATIONS(bool, uchar)
INLINE uchar not_bool(uchar a) { return !a; }

/* The smallest r with 2^r >= n. In integers, since a float can't tell 2^24 + 1 from 2^24. */
INLINE int ceil_log2(uint n) { return n <= 1u ? 0 : 32 - (int)clz(n - 1u); }

/* The two elements that a pair compares in round r of a bitonic merge. A merge's first round mirrors. */
INLINE int bitonic_low(int pair, int bit) { return (pair >> bit << (bit + 1)) | (pair & ((1 << bit) - 1)); }
INLINE int bitonic_high(int low, int merge, int r) { return low ^ (r == 0 ? (2 << merge) - 1 : 1 << (merge - r)); }

/* Hides a loop's length. A compiler that unrolls a long sum loads all its texels first, and spills them. Not all
 * compilers obey a pragma, but none unrolls a loop of unknown length. get_work_dim() is always 1. */
INLINE int not_unrolled(int count) { return count + (int)get_work_dim() - 1; }

/* Some of Qualcomm's compilers abort if one instruction takes both get_local_size(0) and another uniform value. Going
 * through a volatile variable is reported to avoid that. Only their drivers define this extension. */
INLINE int group_size(void) {
#ifdef cl_qcom_ext_host_ptr
    volatile
#endif
    int size = (int)get_local_size(0);
    return size;
}

INLINE float lane_f32(float4 v, int lane) { return lane == 0 ? v.x : lane == 1 ? v.y : lane == 2 ? v.z : v.w; }
INLINE int lane_i32(int4 v, int lane) { return lane == 0 ? v.x : lane == 1 ? v.y : lane == 2 ? v.z : v.w; }

/* A driver may truncate values written to a float16 image, so they are rounded with nearest_halves first. */
#ifdef HAS_HALVES
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
INLINE ushort half_bits(float x) { return as_ushort(convert_half_rte(x)); }
INLINE float half_from_bits(ushort bits) { return (float)as_half(bits); }
INLINE float4 nearest_halves(float4 x) { return convert_float4(convert_half4_rte(x)); }
#else /* These go through private memory, which is slow on a GPU. */
INLINE ushort half_bits(float x) {
    ushort bits;
    vstore_half_rte(x, 0, (private half *)&bits);
    return bits;
}
INLINE float half_from_bits(ushort bits) { return vload_half(0, (const private half *)&bits); }
INLINE float4 nearest_halves(float4 x) {
    ushort4 bits;
    vstore_half4_rte(x, 0, (private half *)&bits);
    return vload_half4(0, (const private half *)&bits);
}
#endif
INLINE float nearest_half(float x) { return half_from_bits(half_bits(x)); }

COMPARISONS(f32, float)
INLINE uchar larger_f32(float a, float b) { return a > b || (a != a && b == b); }
INLINE float negate_f32(float x) { return -x; }
INLINE float abs_f32(float x) { return fabs(x); }
INLINE float floor_f32(float x) { return floor(x); }
INLINE float ceil_f32(float x) { return ceil(x); }
INLINE float round_even_f32(float x) { return rint(x); }
INLINE float exp_f32(float x) { return exp(x); }
INLINE float log_f32(float x) { return log(x); }
INLINE float sin_f32(float x) { return sin(x); }
INLINE float cos_f32(float x) { return cos(x); }
/* A driver's tanh may stop just short of 1. Then x * (1 + tanh(x)) would never reach 0. */
INLINE float tanh_f32(float x) { return fabs(x) > 9.1f ? copysign(1.0f, x) : tanh(x); }
INLINE float sqrt_f32(float x) { return sqrt(x); }
INLINE float rsqrt_f32(float x) { return rsqrt(x); }
INLINE float remainder_f32(float a, float b) { return fmod(a, b); }
INLINE float reciprocal_f32(float x) { return 1.0f / x; }
INLINE float sigmoid_f32(float x) { return 1.0f / (1.0f + exp(-x)); }
INLINE float maximum_f32(float a, float b) { return a > b || a != a ? a : b; }
INLINE float minimum_f32(float a, float b) { return a < b || a != a ? a : b; }

/* exp(x) for an x that is not positive, in half of the built-in's instructions. Its error is under 2e-7 of exp(0). */
INLINE float decay_f32(float x) {
    const float power = x * 1.44269504f, shifted = power + 12583039.0f; /* Its low bits are the rounded power plus 127. */
    const float f = power - (shifted - 12583039.0f);
    const float rest = mad(mad(mad(mad(mad(0.00132646571f, f, 0.00967151103f), f, 0.055507339f), f, 0.240222421f), f, 0.693146978f), f, 1.0f);
    return x < -87.0f ? 0.0f : rest * as_float(as_uint(shifted) << 23);
}

/* Rounds half to even, within 2^17 of zero; NaN becomes the lowest. */
INLINE int steps_f32(float x) { return (int)rint(x > -131072.0f ? fmin(x, 131072.0f) : -131072.0f); }

INLINE float power_f32(float x, float y) {
    if (floor(y) != y || fabs(y) > 64.0f) return pow(x, y);
    float result = 1.0f; /* Exponentiation by squaring keeps integer results exact. */
    for (int bits = (int)fabs(y); bits; bits >>= 1, x *= x) result *= bits & 1 ? x : 1.0f;
    return y < 0.0f ? 1.0f / result : result;
}
