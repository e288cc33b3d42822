/* Helpers for the tuned kernels. Each kernel has an HVX body and a plain C one, which give the same bits. */
#include "parts.h"

#define VECTOR_BYTES 128
#ifdef __clang__
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED
#endif
#if defined(__HVX__) && !defined(MODEL_PLAIN_C) /* These say how often a loop's body is repeated. */
#define ROLLED _Pragma("clang loop unroll(disable)")
#define BY_TWO _Pragma("clang loop unroll_count(2) pipeline(disable)")
#define BY_FOUR _Pragma("clang loop unroll_count(4) pipeline(disable)")
#else
#define ROLLED
#define BY_TWO
#define BY_FOUR
#endif

typedef uint64_t eight_bytes __attribute__((may_alias));
typedef uint32_t four_bytes __attribute__((may_alias));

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

/* Loads without faulting, by reading only aligned lines that hold a byte before `end`. Later lanes are undefined. */
INLINE vector load_within(const void *from, const void *end) {
    const int8_t *first = from, *last = first + minimum_i32(VECTOR_BYTES, (int)((const int8_t *)end - first)) - 1;
    return HVX(valignb)(line_around(last), line_around(first), (int)(uintptr_t)from);
}

/* Like load_within, but faster if the end is seldom near. */
INLINE vector load_before(const int8_t *from, const int8_t *end) {
    return __builtin_expect(end - from >= VECTOR_BYTES, 1) ? load(from) : load_within(from, end);
}

/* All ones in the first `count` bytes, 1 to 128. */
INLINE vector first_bytes(int count) { return HVX(vandqrt)(HVX(pred_scalar2v2)(count), -1); }

/* Writes the bytes of an aligned vector that lie in [first, last). */
INLINE void store_between(uintptr_t line, vector bytes, int first, int last) {
    const vector wanted = HVX(vandnqrt)(HVX(pred_scalar2)(first), -1) & first_bytes(last);
    HVX(vS32b_qpred_ai)(HVX(vandvrt)(wanted, -1), (void *)line, bytes);
}

/* Writes the first `count` bytes, 1 to 128, at any address. */
INLINE void store_first(void *to, vector bytes, int count) {
    const int first = (int)((uintptr_t)to % VECTOR_BYTES), last = first + count;
    const vector rotated = HVX(vror)(bytes, -first);
    store_between((uintptr_t)to, rotated, first, minimum_i32(last, VECTOR_BYTES));
    if (last > VECTOR_BYTES) store_between((uintptr_t)to + VECTOR_BYTES, rotated, 0, last - VECTOR_BYTES);
}

/* An out-of-line store_first, so that rare paths don't grow the code. */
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

/* ORs into each lane the byte that `places` selects for it, among the first `count` of `bytes`. */
INLINE vector pick_bytes(vector into, vector bytes, vector places, int count) {
    const vector table = HVX(vshuffb)(bytes);
    UNROLLED for (int part = 0; part < 4; ++part)
        if (32 * part < count) into = HVX(vlutvvb_oracc)(into, places, table, part);
    return into;
}
#else
#define USE_HVX 0
#endif

/* Prefetches bytes into the L2 cache. */
INLINE void prefetch(const void *from, int bytes) {
#if USE_HVX
    const uint64_t line = VECTOR_BYTES, lines = (uint64_t)minimum_i32(bytes / VECTOR_BYTES, UINT16_MAX);
    __builtin_HEXAGON_Y5_l2fetch((void *)from, line << 32 | line << 16 | lines);
#else
    (void)from, (void)bytes;
#endif
}
