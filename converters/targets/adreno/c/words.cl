/* Operations on words of four bytes. model.c defines which dot product extension the device has. */
INLINE int4 load_words1(global const int *words) { return (int4)(*words, 0, 0, 0); }
INLINE int4 load_words2(global const int *words) { return (int4)(vload2(0, words), 0, 0); }
INLINE int4 load_words3(global const int *words) { return (int4)(vload3(0, words), 0); }
INLINE int4 load_words4(global const int *words) { return vload4(0, words); }
INLINE int word_of_lanes(int4 bytes) { return as_int(convert_uchar4(bytes & 255)); }
INLINE int4 add_i32x4(int4 a, int4 b) { return as_int4(as_uint4(a) + as_uint4(b)); }

#ifdef QUALCOMM_DOT_PRODUCT
#pragma OPENCL EXTENSION cl_qcom_dot_product8 : enable
#endif

/* The bytes of x are unsigned, and those of w signed. */
INLINE int dot_bytes(int x, int w, int total) {
#if defined(KHRONOS_DOT_PRODUCT)
    return dot_acc_sat_4x8packed_su_int(as_uint(w), as_uint(x), total);
#elif defined(QUALCOMM_DOT_PRODUCT)
    return qcom_dot8_acc(as_uint(w), as_uint(x), total);
#else
    const int4 a = convert_int4(as_uchar4(x)), b = convert_int4(as_char4(w));
    return mad24(a.w, b.w, mad24(a.z, b.z, mad24(a.y, b.y, mad24(a.x, b.x, total))));
#endif
}

/* Multiplies one word of inputs by the weights of four output channels. */
#if defined(KHRONOS_DOT_PRODUCT) || defined(QUALCOMM_DOT_PRODUCT)
INLINE int4 dot_bytes4(int x, int4 w, int4 totals) {
    return (int4)(dot_bytes(x, w.x, totals.x), dot_bytes(x, w.y, totals.y), dot_bytes(x, w.z, totals.z),
                  dot_bytes(x, w.w, totals.w));
}
#elif defined(POCL_DEVICE_ADDRESS_BITS)
/* A kernel has about a hundred of these. On a CPU, PoCL builds it in half the time if they stay calls, and one wide
 * product wins back what the calls cost. */
__attribute__((noinline)) static int4 dot_bytes4(int x, int4 w, int4 totals) {
    const int16 products = convert_int16(as_char16(w)) * convert_int16(as_uchar16((int4)x));
    const int8 pairs = products.even + products.odd;
    return add_i32x4(totals, pairs.even + pairs.odd);
}
#else
INLINE int4 dot_bytes4(int x, int4 w, int4 totals) {
    const int4 inputs = convert_int4(as_uchar4(x));
    const char16 weights = as_char16(w);
    totals = mad24((int4)inputs.x, convert_int4(weights.s048c), totals);
    totals = mad24((int4)inputs.y, convert_int4(weights.s159d), totals);
    totals = mad24((int4)inputs.z, convert_int4(weights.s26ae), totals);
    return mad24((int4)inputs.w, convert_int4(weights.s37bf), totals);
}
#endif
