/* Requantizes int32 accumulators to bytes, bit for bit as TOSA's RESCALE and TensorFlow Lite do. */
#include "vector.h"

/* If all negative results are clamped, double rounding can ignore the sign. */
enum { ROUND_ONCE, ROUND_TWICE, ROUND_TWICE_UNSIGNED };

/* An accumulator is multiplied, and then shifted right by 32 + `down`. */
typedef struct {
    int zero, low, high;
    int rounding;
    int lifts; /* Nonzero if any `down` is negative, which needs a left shift first. */
} output_grid;

INLINE int8_t requantize(int32_t sum, int32_t multiplier, int down, output_grid grid) {
    const int32_t scaled = grid.rounding == ROUND_ONCE ? scale_i32(sum, multiplier, 32 + down) : scale_twice_i32(sum, multiplier, 32 + down);
    return (int8_t)(minimum_i32(maximum_i32(scaled, grid.low - grid.zero), grid.high - grid.zero) + grid.zero);
}

#if USE_HVX
/* Returns x * multiplier / 2^31, such that one more rounding shift gives the final result. */
INLINE vector high_product(vector x, vector multiplier, int rounding) {
    const vector low = HVX(vmpyewuh)(x, multiplier);
    if (rounding == ROUND_ONCE) return HVX(vmpyowh_sacc)(low, x, multiplier);
    const vector rounded = HVX(vmpyowh_rnd_sacc)(low, x, multiplier);
    return rounding == ROUND_TWICE ? HVX(vaddw)(rounded, HVX(vasrw)(x, 31)) : rounded;
}

/* Rescales and adds the zero point. An accumulator that a left shift would overflow saturates the byte anyway. */
INLINE vector scale_sums(vector sums, vector multipliers, vector downs, output_grid grid) {
    vector high = high_product(sums, multipliers, grid.rounding);
    if (grid.lifts) {
        const vector none = HVX(vd0)(), lift = HVX(vmaxw)(HVX(vsubw)(none, downs), none), limit = HVX(vasrwv)(HVX(lvsplatw)(INT32_MAX), lift);
        const vector lifted = HVX(vaslwv)(HVX(vmaxw)(HVX(vminw)(sums, limit), ~limit), lift);
        high = HVX(vmux)(HVX(vgtw)(lift, none), high_product(lifted, multipliers, ROUND_ONCE), high);
        downs = HVX(vmaxw)(downs, none);
    }
    return HVX(vavgwrnd)(HVX(vasrwv)(high, downs), HVX(lvsplatw)(2 * grid.zero));
}

INLINE vector clamp_bytes(vector bytes, output_grid grid) {
    if (grid.low > INT8_MIN) bytes = HVX(vmaxb)(bytes, HVX(lvsplatb)(grid.low));
    return grid.high < INT8_MAX ? HVX(vminb)(bytes, HVX(lvsplatb)(grid.high)) : bytes;
}

/* Saturates the first `count` of four vectors of words, and keeps their order. One or two repeat in the upper half. */
INLINE vector pack_bytes(const vector words[], int count, output_grid grid) {
    const vector low = HVX(vpackwh_sat)(words[count > 1], words[0]);
    const vector high = count > 2 ? HVX(vpackwh_sat)(words[count > 3 ? 3 : 2], words[2]) : low;
    return clamp_bytes(HVX(vpackhb_sat)(high, low), grid);
}

/* Packs like pack_bytes, from the order that widening twice leaves: lanes 0, 2, 1 and 3 of every four. */
INLINE vector interleave_bytes(const vector words[], output_grid grid) {
    return clamp_bytes(HVX(vasrhbsat)(HVX(vsatwh)(words[3], words[2]), HVX(vsatwh)(words[1], words[0]), 0), grid);
}
#endif
