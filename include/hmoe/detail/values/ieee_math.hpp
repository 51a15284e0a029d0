// Refuses compiler flags that let floating-point results differ from IEEE 754's. Under them a softmax loses
// its exponential, sums lose their order, and tests for NaN vanish, all with no error.
#pragma once

#include <limits>

#if defined(__FAST_MATH__) || (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__) || \
    defined(__ASSOCIATIVE_MATH__) || defined(__RECIPROCAL_MATH__) || defined(__NO_SIGNED_ZEROS__)
#error "hmoe gives wrong results under -ffast-math, -Ofast and their parts: add -fno-fast-math for this file."
#elif defined(__clang__) && defined(__x86_64__) && !defined(__CUDACC__)
// Clang sets no macro for -funsafe-math-optimizations and its parts, but rejects this pragma under them.
#pragma float_control(except, on, push)  // hmoe gives wrong results under fast math: add -fno-fast-math
#pragma float_control(pop)
#endif

namespace hmoe::detail {

/// Finds at run time what the checks above cannot see, such as clang's -fno-honor-nans.
inline bool compiled_with_ieee_math() {
  constexpr float absorbs_one = 0x1p30F;
  // Volatile, so that the compiler can only use what it assumes of every float.
  const volatile float nan = std::numeric_limits<float>::quiet_NaN();
  const volatile float infinity = std::numeric_limits<float>::infinity();
  const volatile float one = 1;
  return __builtin_isnan(nan) != 0 && __builtin_isinf(infinity) != 0 &&
         (one + absorbs_one) - absorbs_one == 0;
}

}  // namespace hmoe::detail
