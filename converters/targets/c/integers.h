/* Integer operations in both C and OpenCL C. The includer defines INLINE, and TRUTH as the type of a bool. */
#define COMPARISONS(S, T)                                   \
    INLINE TRUTH equal_##S(T a, T b) { return a == b; }     \
    INLINE TRUTH greater_##S(T a, T b) { return a > b; }    \
    INLINE TRUTH greater_equal_##S(T a, T b) { return a >= b; }

#define BIT_OPERATIONS(S, T)                          \
    INLINE T and_##S(T a, T b) { return (T)(a & b); } \
    INLINE T or_##S(T a, T b) { return (T)(a | b); }  \
    INLINE T xor_##S(T a, T b) { return (T)(a ^ b); }

/* U is the unsigned type that T computes in. */
#define INTEGER_OPERATIONS(S, T, U, LOW, HIGH)                                                          \
    COMPARISONS(S, T)                                                                                   \
    BIT_OPERATIONS(S, T)                                                                                \
    INLINE T not_##S(T a) { return (T) ~(U)a; }                                                         \
    INLINE T add_##S(T a, T b) { return (T)((U)a + (U)b); }                                             \
    INLINE T subtract_##S(T a, T b) { return (T)((U)a - (U)b); }                                        \
    INLINE T multiply_##S(T a, T b) { return (T)((U)a * (U)b); }                                        \
    INLINE T negate_##S(T a) { return subtract_##S(0, a); }                                             \
    INLINE T abs_##S(T a) { return greater_##S(0, a) ? negate_##S(a) : a; }                             \
    INLINE T maximum_##S(T a, T b) { return a > b ? a : b; }                                            \
    INLINE T minimum_##S(T a, T b) { return a < b ? a : b; }                                            \
    INLINE T divide_##S(T a, T b) {                                                                     \
        return b == 0 ? 0 : (LOW) != 0 && b == (T)-1 ? negate_##S(a) : (T)(a / b);                      \
    }                                                                                                   \
    INLINE T remainder_##S(T a, T b) { return subtract_##S(a, multiply_##S(divide_##S(a, b), b)); }     \
    INLINE T shift_left_##S(T a, T b) { return (T)((U)a << ((U)b & (8 * sizeof(T) - 1))); }             \
    INLINE T shift_right_##S(T a, T b) { return (T)(a >> ((U)b & (8 * sizeof(T) - 1))); }               \
    INLINE T to_##S(float x) { return x >= (float)(HIGH) ? (HIGH) : x > (float)(LOW) ? (T)x : x == x ? (LOW) : 0; }
