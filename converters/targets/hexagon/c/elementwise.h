/* Add, subtract, multiply and table lookup on runs of bytes. A uint8 operand is the int8 one plus 128. */
#include "scaling.h"

typedef struct {
    int repeats;  /* One element is broadcast to the whole run. */
    int flip;     /* 0x80 for uint8. */
    int zero, factor;
} operand;

enum { BINARY_SUM, BINARY_PRODUCT };

typedef struct {
    int count, kind, flip;
    operand a, b;
    output_grid grid;
    /* A sum is (a * a.factor + b * b.factor + offset) >> shift.
     * A product is (a - a.zero) * (b - b.zero), requantized by the multiplier and `down`. */
    int offset, shift, multiplier, down;
} binary_shape;

typedef struct {
    int count, flip;
    operand a;
} lookup_shape;

#if USE_HVX
INLINE vector load_operand(const int8_t *from, int at, int aligned, const int8_t *end, int count, operand x) {
    if (x.repeats) return flip_bytes(HVX(lvsplatb)(*from), x.flip);
    if (count < VECTOR_BYTES) return flip_bytes(load_before(from, end), x.flip);
    return flip_bytes(aligned ? *(const vector *)(from + at) : load(from + at), x.flip);
}

INLINE int in_phase(const void *in, const void *out, operand x) {
    return x.repeats || ((uintptr_t)in - (uintptr_t)out) % VECTOR_BYTES == 0;
}

/* Stores RESULT(at, aligned) over a part of a run. Its first and last vector may overlap their neighbours, and write
 * some bytes again. Between them, a long run whose operands are in phase uses aligned accesses, which cost less. */
#define FOR_EACH_VECTOR(out, count, own, IN_PHASE, RESULT)                                                       \
    if (own.first == own.end) return;                                                                            \
    if ((count) < VECTOR_BYTES) {                                                                                \
        store_first(out, RESULT(0, 0), count);                                                                   \
        return;                                                                                                  \
    }                                                                                                            \
    if ((count) >= 8 * VECTOR_BYTES && (IN_PHASE)) {                                                             \
        const int skipped = (int)(-(uintptr_t)out % VECTOR_BYTES);                                               \
        _Pragma("clang loop unroll_count(2)")                                                                    \
        for (int at = own.first + skipped; at + VECTOR_BYTES <= own.end; at += VECTOR_BYTES)                     \
            *(vector *)(out + at) = RESULT(at, 1);                                                               \
        _Pragma("clang loop unroll(disable)") for (int edge = 0; edge < 2; ++edge) {                             \
            const int at = edge ? own.end - VECTOR_BYTES : own.first;                                            \
            store(out + at, RESULT(at, 0));                                                                      \
        }                                                                                                        \
        return;                                                                                                  \
    }                                                                                                            \
    _Pragma("clang loop unroll(disable)") for (int start = own.first; start < own.end; start += VECTOR_BYTES) {  \
        const int at = minimum_i32(start, own.end - VECTOR_BYTES);                                               \
        store(out + at, RESULT(at, 0));                                                                          \
    }

/* Computes the even or the odd bytes of a vector, in 16-bit lanes. */
INLINE vector binary_halves(vector a, vector b, binary_shape s) {
    if (s.kind == BINARY_SUM) {
        vector_pair sums = HVX(vcombine)(HVX(lvsplatw)(s.offset), HVX(lvsplatw)(s.offset));
        sums = HVX(vmpyh_acc)(sums, a, __builtin_HEXAGON_A2_combine_ll(s.a.factor, s.a.factor));
        sums = HVX(vmpyh_acc)(sums, b, __builtin_HEXAGON_A2_combine_ll(s.b.factor, s.b.factor));
        return HVX(vasrwhsat)(HVX(hi)(sums), HVX(lo)(sums), s.shift);
    }
    const vector_pair products = HVX(vmpyhv)(HVX(vsubh)(a, HVX(lvsplath)(s.a.zero)), HVX(vsubh)(b, HVX(lvsplath)(s.b.zero)));
    const vector multiplier = HVX(lvsplatw)(s.multiplier), down = HVX(lvsplatw)(s.down);
    return HVX(vsatwh)(scale_sums(HVX(hi)(products), multiplier, down, s.grid), scale_sums(HVX(lo)(products), multiplier, down, s.grid));
}

INLINE vector binary_vector(vector a, vector b, binary_shape s) {
    const vector_pair left = HVX(vsb)(a), right = HVX(vsb)(b);
    const vector even = binary_halves(HVX(lo)(left), HVX(lo)(right), s);
    const vector odd = binary_halves(HVX(hi)(left), HVX(hi)(right), s);
    return flip_bytes(clamp_bytes(HVX(vasrhbsat)(odd, even, 0), s.grid), s.flip);
}

/* vlut32 looks up 32 entries at a time, in a table whose two halves are shuffled together. */
INLINE vector lookup_vector(vector index, vector lower, vector upper) {
    vector low = HVX(vlutvvb)(index, lower, 0), high = HVX(vlutvvb)(index, upper, 4);
    UNROLLED for (int part = 1; part < 4; ++part) {
        low = HVX(vlutvvb_oracc)(low, index, lower, part);
        high = HVX(vlutvvb_oracc)(high, index, upper, 4 + part);
    }
    return HVX(vor)(low, high);
}
#endif

/* `a_end` and `b_end` are the ends of the whole tensors: a short run may be loaded together with what follows it. */
INLINE void binary(const void *a_run, const void *a_end, const void *b_run, const void *b_end, void *result, share part,
                   binary_shape s) {
    const range own = range_of_part(s.count, VECTOR_BYTES, part);
    const int8_t *restrict a = a_run, *restrict b = b_run;
    int8_t *restrict out = result;
#if USE_HVX
#define BINARY_AT(at, aligned) \
    binary_vector(load_operand(a, at, aligned, a_end, s.count, s.a), load_operand(b, at, aligned, b_end, s.count, s.b), s)
    FOR_EACH_VECTOR(out, s.count, own, in_phase(a, out, s.a) && in_phase(b, out, s.b), BINARY_AT)
#else
    (void)a_end, (void)b_end;
    for (int i = own.first; i < own.end; ++i) {
        const int32_t x = (int8_t)(a[s.a.repeats ? 0 : i] ^ s.a.flip), y = (int8_t)(b[s.b.repeats ? 0 : i] ^ s.b.flip);
        const int32_t stored =
            s.kind == BINARY_SUM
                ? minimum_i32(maximum_i32((x * s.a.factor + y * s.b.factor + s.offset) >> s.shift, s.grid.low), s.grid.high)
                : requantize((x - s.a.zero) * (y - s.b.zero), s.multiplier, s.down, s.grid);
        out[i] = (int8_t)(stored ^ s.flip);
    }
#endif
}

/* The table is indexed by the bits of the signed input. */
static __attribute__((noinline, unused)) void lookup(const void *run, const void *end, const int8_t *restrict table,
                                                     void *result, share part, lookup_shape s) {
    const range own = range_of_part(s.count, VECTOR_BYTES, part);
    const int8_t *restrict in = run;
    int8_t *restrict out = result;
#if USE_HVX
    const vector first = flip_bytes(HVX(vshuffb)(load(table + s.a.flip)), s.flip);
    const vector second = flip_bytes(HVX(vshuffb)(load(table + (VECTOR_BYTES - s.a.flip))), s.flip);
    const operand bits = {0, 0, 0, 0};
#define LOOKUP_AT(at, aligned) lookup_vector(load_operand(in, at, aligned, end, s.count, bits), first, second)
    FOR_EACH_VECTOR(out, s.count, own, in_phase(in, out, bits), LOOKUP_AT)
#else
    (void)end;
    for (int i = own.first; i < own.end; ++i) out[i] = (int8_t)(table[(uint8_t)in[i] ^ s.a.flip] ^ s.flip);
#endif
}
