/* The building blocks of vectorized loops. A value is an array of up to four vectors, which `q` indexes. */
#include "words.h"

#define MOST_TABLE_ENTRIES 512

#if USE_HVX
#define AS_WRITTEN _Pragma("clang loop unroll(disable) pipeline(disable)")
#define VECTORS(name, count) vector name[count] __attribute__((unused));
#define AT(number, statement) { enum { q = number }; statement; }
#define EACH1(statement) AT(0, statement)
#define EACH2(statement) EACH1(statement) AT(1, statement)
#define EACH3(statement) EACH2(statement) AT(2, statement)
#define EACH4(statement) EACH3(statement) AT(3, statement)

INLINE vector load_aligned(const void *from) { return *(const vector *)from; }
INLINE void store_aligned(void *to, vector bytes) { *(vector *)to = bytes; }
INLINE vector load_first(const void *from, int count) { return load_within(from, (const int8_t *)from + count); }

/* A store_first for bytes that cross no vector boundary. */
INLINE void store_inside(void *to, vector bytes, int count) {
    const int back = -(int)(uintptr_t)to;
    HVX(vS32b_qpred_ai)(HVX(vandvrt)(HVX(vror)(first_bytes(count), back), -1), to, HVX(vror)(bytes, back));
}

/* These widen stored elements to words, and return vector `q` of the result. */
INLINE vector half_of(vector_pair pair, int which) { return which ? HVX(hi)(pair) : HVX(lo)(pair); }
INLINE vector words_of_i16(const vector stored[], int q) { return half_of(HVX(vunpackh)(stored[q / 2]), q % 2); }
INLINE vector words_of_u16(const vector stored[], int q) { return half_of(HVX(vunpackuh)(stored[q / 2]), q % 2); }
INLINE vector words_of_i8(const vector stored[], int q) { return half_of(HVX(vunpackh)(half_of(HVX(vunpackb)(*stored), q / 2)), q % 2); }
INLINE vector words_of_u8(const vector stored[], int q) { return half_of(HVX(vunpackuh)(half_of(HVX(vunpackub)(*stored), q / 2)), q % 2); }

/* This puts each element into the upper half of its word, and leaves the lower half undefined. */
INLINE vector upper_halves_of_i16(const vector stored[], int q) { return half_of(HVX(vshuffvdd)(stored[q / 2], stored[q / 2], -2), q % 2); }

/* These narrow words again, from as many of `count` vectors as fit into one. */
INLINE vector low_halves(const vector words[], int count) { return HVX(vpackeh)(words[count > 1], words[0]); }
INLINE vector low_bytes(const vector words[], int count) {
    const vector first = low_halves(words, count);
    return HVX(vpackeb)(count > 2 ? low_halves(words + 2, count - 2) : first, first);
}

/* These limit the words to a range first. */
INLINE vector limited_bytes(const vector words[], int count, int low, int high) {
    const vector bytes = pack_bytes(words, count, (output_grid){.low = INT8_MIN, .high = INT8_MAX});
    return __builtin_constant_p(low + high) && high - low == UINT8_MAX ? bytes : HVX(vminb)(HVX(vmaxb)(bytes, HVX(lvsplatb)(low)), HVX(lvsplatb)(high));
}
INLINE vector limited_halves(const vector words[], int count, int low, int high) {
    const vector halves = HVX(vpackwh_sat)(words[count > 1], words[0]);
    return __builtin_constant_p(low + high) && high - low == UINT16_MAX ? halves : HVX(vminh)(HVX(vmaxh)(halves, HVX(lvsplath)(low)), HVX(lvsplath)(high));
}

/* Combines the lanes, of `item` bytes, in the first `bytes` of the vectors. */
INLINE int32_t total_of_lanes(vector (*combine)(vector, vector), const vector lanes[], int bytes, int item, vector identity) {
    const int last = (bytes - 1) / VECTOR_BYTES, left = bytes - last * VECTOR_BYTES;
    vector total = left == VECTOR_BYTES ? lanes[last] : HVX(vmux)(HVX(pred_scalar2v2)(left), lanes[last], identity);
    UNROLLED for (int q = 0; q < 3; ++q) if (q < last) total = combine(total, lanes[q]);
    UNROLLED for (int by = VECTOR_BYTES / 2; by > 0; by /= 2)
        if (by >= item && by < bytes) total = combine(total, HVX(vror)(total, by));
    return total[0];
}

/* HVX gathers only within VTCM, so the scalar unit fetches what lies far apart. */
#define GATHER(name, type)                                                                                     \
    static __attribute__((noinline, unused)) void name(vector *restrict stored, const void *restrict first,    \
                                                       const vector *restrict offsets, int lanes) {            \
        typedef type item __attribute__((may_alias));                                                          \
        const item *from = first;                                                                              \
        const eight_bytes *pairs = (const eight_bytes *)offsets;                                               \
        item *to = (item *)stored;                                                                             \
        AS_WRITTEN for (; lanes >= 16; lanes -= 16, pairs += 8, to += 16) \
            UNROLLED for (int i = 0; i < 16; ++i) to[i] = from[(uint32_t)(pairs[i / 2] >> i % 2 * 32)];        \
        AS_WRITTEN for (int i = 0; i < lanes; ++i) to[i] = from[((const four_bytes *)pairs)[i]]; \
    }
GATHER(gather_1, uint8_t)
GATHER(gather_2, uint16_t)
GATHER(gather_4, uint32_t)

/* A small lookup table in the form that vlut reads: a plane for each byte of the entries, with 128 entries per vector.
 */
typedef struct {
    vector planes[4][MOST_TABLE_ENTRIES / VECTOR_BYTES];
} lookup_table;

static __attribute__((noinline, unused)) void prepare_table(lookup_table *table, const void *entries, int count, int item) {
    const int8_t *from = entries, *end = from + count * item;
    for (int chunk = 0; chunk * VECTOR_BYTES < count; ++chunk) {
        vector v[4];
        for (int i = 0; i < item; ++i, from += VECTOR_BYTES) v[i] = from < end ? load_within(from, end) : WORDS(0);
        for (int pass = 1; pass < item; pass *= 2) { /* A pass separates the even bytes from the odd ones. */
            const vector old[] = {v[0], v[1], v[item - 2], v[item - 1]};
            for (int i = 0; i < item / 2; ++i) {
                v[i] = HVX(vpackeb)(old[2 * i + 1], old[2 * i]);
                v[i + item / 2] = HVX(vpackob)(old[2 * i + 1], old[2 * i]);
            }
        }
        for (int plane = 0; plane < item; ++plane) table->planes[plane][chunk] = HVX(vshuffb)(v[plane]);
    }
}

INLINE vector look_up_plane(const vector plane[], vector low, vector high, int count) {
    vector found[] = {WORDS(0), WORDS(0)};
    UNROLLED for (int part = 0; part < MOST_TABLE_ENTRIES / 32; ++part)
        if (32 * part < count) found[part / 8] = HVX(vlutvvb_oracc)(found[part / 8], low, plane[part / 4], part % 8);
    return count > 256 ? HVX(vmux)(HVX(veqb)(high, WORDS(0)), found[0], found[1]) : found[0];
}

/* Fills `item` vectors with the entries at the offsets. */
INLINE void look_up(vector stored[], const lookup_table *table, const vector offsets[], int vectors, int count, int item) {
    const vector first = low_halves(offsets, vectors), second = vectors > 2 ? low_halves(offsets + 2, vectors - 2) : first;
    const vector low = HVX(vpackeb)(second, first), high = HVX(vpackob)(second, first);
    UNROLLED for (int plane = 0; plane < 4; ++plane) if (plane < item) stored[plane] = look_up_plane(table->planes[plane], low, high, count);
    if (item == 1) return;
    const vector_pair lower = HVX(vshuffvdd)(stored[1], stored[0], -1);
    if (item == 2) {
        EACH2(stored[q] = half_of(lower, q))
        return;
    }
    const vector_pair upper = HVX(vshuffvdd)(stored[3], stored[2], -1);
    EACH4(stored[q] = half_of(HVX(vshuffvdd)(half_of(upper, q / 2), half_of(lower, q / 2), -2), q % 2))
}
#endif
