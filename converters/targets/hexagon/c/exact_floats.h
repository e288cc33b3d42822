/* Makes floats compute as they did when the model was verified, whatever the build flags. */
#if defined(__FAST_MATH__) || (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__)
#error "model.c needs infinities, NaN and its own order of sums. Build it without -ffast-math."
#endif
#ifdef __clang__
#pragma STDC FP_CONTRACT OFF
#endif

/* With -fvectorize, loops would get HVX's qfloat, which has no infinity and no NaN. */
#if defined(__HVX__) && __HVX_ARCH__ >= 68
#define WITHOUT_QFLOAT
#pragma clang attribute push(__attribute__((target("no-hvx-qfloat,no-hvx-ieee-fp"))), apply_to = function)
#endif
