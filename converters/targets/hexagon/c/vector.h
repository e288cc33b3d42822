/* What the tuned kernels share. Each kernel has an HVX body and a plain C one, which give the same bits. */
#include "scalar.h"

#define VECTOR_BYTES 128
#ifdef __clang__
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED
#endif

/* A sum becomes an int8 in three moves: a shift that leaves six bits of fraction, a saturation to 16 bits,
 * and a multiplier between 1/2 and 1 with 15 bits of fraction. A negative shift goes left. */
#define FRACTION_BITS 6

typedef struct {
    int zero, low, high;
} output_grid;

INLINE int8_t requantize(int32_t sum, int shift, int multiplier, output_grid grid) {
    const int32_t shifted = shift < 0 ? shift_left_i32(sum, -shift) : sum >> shift;
    const int32_t scaled = (minimum_i32(maximum_i32(shifted, INT16_MIN), INT16_MAX) * multiplier + (1 << 14)) >> 15;
    const int32_t rounded = (scaled + (1 << (FRACTION_BITS - 1))) >> FRACTION_BITS;
    return (int8_t)minimum_i32(maximum_i32(rounded + grid.zero, grid.low), grid.high);
}

#if defined(__HVX__) && __HVX_LENGTH__ == VECTOR_BYTES && !defined(MODEL_PLAIN_C)
#define USE_HVX 1
#define HVX(name) __builtin_HEXAGON_V6_##name##_128B

typedef int32_t vector __attribute__((vector_size(VECTOR_BYTES), aligned(VECTOR_BYTES), may_alias));
typedef int32_t vector_pair __attribute__((vector_size(2 * VECTOR_BYTES), aligned(VECTOR_BYTES)));
typedef int32_t unaligned_vector __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias));

/* Volatile, or LLVM merges neighbouring unaligned accesses into aligned ones that reach past the buffer. */
INLINE vector load(const void *from) { return *(const volatile unaligned_vector *)from; }
INLINE void store(void *to, vector bytes) { *(volatile unaligned_vector *)to = bytes; }

INLINE vector line_around(const int8_t *byte) { return *(const volatile vector *)(byte - (uintptr_t)byte % VECTOR_BYTES); }

/* Lanes from `end` on mean nothing. It reads only aligned lines that hold a byte before `end`, so it can't fault. */
INLINE vector load_before(const int8_t *from, const int8_t *end) {
    if (__builtin_expect(end - from >= VECTOR_BYTES, 1)) return load(from);
    return HVX(valignb)(line_around(end - 1), line_around(from), (int)(uintptr_t)from);
}

/* Writes the bytes of an aligned vector that lie in [first, last). */
INLINE void store_between(uintptr_t line, vector bytes, int first, int last) {
    const vector wanted = HVX(vandnqrt)(HVX(pred_scalar2)(first), -1) & HVX(vandqrt)(HVX(pred_scalar2v2)(last), -1);
    HVX(vS32b_qpred_ai)(HVX(vandvrt)(wanted, -1), (void *)line, bytes);
}

/* Writes the first `count` bytes, 1 to 128, at any address. */
INLINE void store_first(void *to, vector bytes, int count) {
    const int first = (int)((uintptr_t)to % VECTOR_BYTES), last = first + count;
    const vector rotated = HVX(vror)(bytes, -first);
    store_between((uintptr_t)to, rotated, first, minimum_i32(last, VECTOR_BYTES));
    if (last > VECTOR_BYTES) store_between((uintptr_t)to + VECTOR_BYTES, rotated, 0, last - VECTOR_BYTES);
}

/* For rare paths, which should not grow the code. */
static __attribute__((noinline, cold, unused)) void store_near_the_end(void *to, vector bytes, int count) {
    store_first(to, bytes, count);
}

/* Writes nothing at or past `end`. */
INLINE void store_before(int8_t *to, vector bytes, const int8_t *end) {
    if (__builtin_expect(end - to >= VECTOR_BYTES, 1)) store(to, bytes);
    else store_first(to, bytes, (int)(end - to));
}

INLINE vector flip_bytes(vector bytes, int flip) { return flip ? HVX(vxor)(bytes, HVX(lvsplatb)(flip)) : bytes; }

#define NO_BYTE (-1)

/* Ors into each lane the byte, of the first `count`, that `places` names for it. */
INLINE vector pick_bytes(vector into, vector bytes, vector places, int count) {
    const vector table = HVX(vshuffb)(bytes);
    UNROLLED for (int part = 0; part < 4; ++part)
        if (32 * part < count) into = HVX(vlutvvb_oracc)(into, places, table, part);
    return into;
}

/* Sums, already shifted and saturated to 16 bits, become values that only lack the last shift. */
INLINE vector scale_halves(vector halves, vector multipliers, output_grid grid) {
    const vector scaled = HVX(vmpyhvsrs)(halves, multipliers);
    return HVX(vaddhsat)(scaled, HVX(lvsplath)(grid.zero * (1 << FRACTION_BITS) + (1 << (FRACTION_BITS - 1))));
}

/* The same from two vectors of shifted sums, which interleave. */
INLINE vector scale_sums(vector even, vector odd, vector multipliers, output_grid grid) {
    return scale_halves(HVX(vsatwh)(odd, even), multipliers, grid);
}

INLINE vector clamp_bytes(vector bytes, output_grid grid) {
    if (grid.low > INT8_MIN) bytes = HVX(vmaxb)(bytes, HVX(lvsplatb)(grid.low));
    return grid.high < INT8_MAX ? HVX(vminb)(bytes, HVX(lvsplatb)(grid.high)) : bytes;
}

INLINE vector interleave_bytes(vector even, vector odd, output_grid grid) {
    return clamp_bytes(HVX(vasrhbsat)(odd, even, FRACTION_BITS), grid);
}
#else
#define USE_HVX 0
#endif
