// Arithmetic that gives the same bits on a float, on a pack of eight and on a GPU lane.
//
// Compilers fuse a product into a later sum as they please, so gates never write `a * b` on floats: they call
// `times` or `fused`. Nor do they write `a / b`, which nvcc's --use_fast_math approximates, but `quotient`.
#pragma once

#include <cstdint>
#include <limits>

#include <hmoe/detail/values/ieee_math.hpp>
#include <hmoe/detail/values/integer_math.hpp>

/// Marks code that is generic over lanes. It is inlined so that it takes on its caller's instruction set.
#define HMOE_DETAIL_LANES __attribute__((always_inline)) HMOE_HOST_DEVICE inline

namespace hmoe::detail {

inline constexpr float float_infinity = std::numeric_limits<float>::infinity();
inline constexpr float float_nan = std::numeric_limits<float>::quiet_NaN();
inline constexpr float float_largest = std::numeric_limits<float>::max();
inline constexpr float float_lowest = std::numeric_limits<float>::lowest();

// The operations on one lane. detail/host/pack.hpp overloads them for eight.
HMOE_DETAIL_LANES float fused(float a, float b, float c) {
#ifdef __CUDA_ARCH__
  return __fmaf_rn(a, b, c);
#else
  return __builtin_fmaf(a, b, c);
#endif
}

HMOE_DETAIL_LANES float quotient(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fdiv_rn(a, b);
#else
  return a / b;
#endif
}

HMOE_DETAIL_LANES float square_root(float x) {
#ifdef __CUDA_ARCH__
  return __fsqrt_rn(x);
#else
  return __builtin_sqrtf(x);
#endif
}

template <class T>
HMOE_DETAIL_LANES T where(bool holds, T a, T b) {
  return holds ? a : b;
}

HMOE_DETAIL_LANES float to_float(std::int32_t x) { return static_cast<float>(x); }
HMOE_DETAIL_LANES std::int32_t truncate_to_int(float x) { return static_cast<std::int32_t>(x); }

template <class To, class From>
HMOE_DETAIL_LANES To lane_bits(From x) {
  return bits_as<To>(x);
}

/// A rounded product that no compiler may fuse further.
template <class A, class B>
HMOE_DETAIL_LANES auto times(const A& a, const B& b) {
  return fused(a, b, 0.0F);
}

/// `c0 + x * (c1 + x * ...)`.
template <class F, class... Higher>
HMOE_DETAIL_LANES F polynomial(const F& x, float c0, Higher... higher) {
  if constexpr (sizeof...(Higher) == 0) {
    return F(c0);
  } else {
    return fused(polynomial(x, higher...), x, c0);
  }
}

template <class F>
HMOE_DETAIL_LANES auto is_number(const F& x) {
  return x >= -float_infinity;
}

template <class F>
HMOE_DETAIL_LANES F minus_magnitude(const F& x) {
  constexpr std::uint32_t sign = 0x80000000U;
  return lane_bits<float>(lane_bits<std::uint32_t>(x) | sign);
}

// Keys are integers that sort as `gates::top_k` ranks values. Two lie below minus infinity.
inline constexpr std::int32_t excluded_key = INT32_MIN;
inline constexpr std::int32_t nan_key = INT32_MIN + 1;

template <class I>
HMOE_DETAIL_LANES I mirror_negatives(const I& bits) {
  return bits ^ ((bits >> 31) & INT32_MAX);
}

template <class F>
HMOE_DETAIL_LANES auto key_of(const F& value) {
  // Adding zero turns -0.0 into 0.0.
  return where(is_number(value), mirror_negatives(lane_bits<std::int32_t>(value + 0.0F)), +nan_key);
}

/// The inverse; the two lowest keys give NaN.
template <class I>
HMOE_DETAIL_LANES auto value_of(const I& key) {
  return lane_bits<float>(mirror_negatives(key));
}

}  // namespace hmoe::detail
