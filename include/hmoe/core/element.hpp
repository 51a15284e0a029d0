/// @file
/// The narrow floating-point types. Each has the bits of its CUDA and PyTorch namesake, so pointers to
/// those may be cast to these.
#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

#include <hmoe/core/config.hpp>
#include <hmoe/detail/values/float_bits.hpp>
#include <hmoe/detail/values/ieee_math.hpp>

namespace hmoe {

/// 8 exponent and 7 mantissa bits. Conversion rounds to nearest, ties to even.
struct bfloat16 {
  /// The encoding, with the sign in the highest bit.
  std::uint16_t bits;

  /// Leaves the bits uninitialised, as for a `float`.
  bfloat16() = default;
  /// Rounds `value`. A NaN stays one.
  HMOE_HOST_DEVICE explicit bfloat16(float value) {
    const auto wide = detail::bits_as<std::uint32_t>(value);
    const bool is_nan = (wide & detail::float_magnitude_mask) > detail::float_infinity_bits;
    bits = static_cast<std::uint16_t>(is_nan ? +detail::nan16 : detail::shift_to_nearest_even(wide, 16));
  }
  /// The exact value.
  HMOE_HOST_DEVICE explicit operator float() const {
    return detail::bits_as<float>(std::uint32_t{bits} << 16);
  }
};

/// IEEE 754 binary16. Conversion rounds to nearest, ties to even.
struct float16 {
  /// The encoding, with the sign in the highest bit.
  std::uint16_t bits;

  /// Leaves the bits uninitialised, as for a `float`.
  float16() = default;
  /// Rounds `value`. A NaN stays one, and magnitudes past the range become infinite.
  HMOE_HOST_DEVICE explicit float16(float value) {
#ifdef __CUDA_ARCH__
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const auto wide = detail::bits_as<std::uint32_t>(value);
    const std::uint32_t magnitude = wide & detail::float_magnitude_mask;
    const std::uint32_t rounded = detail::smaller(detail::narrow_magnitude<10, 15>(magnitude), infinity);
    bits = static_cast<std::uint16_t>(
        magnitude > detail::float_infinity_bits ? detail::nan16 : ((wide >> 16) & sign) | rounded);
#endif
  }
  /// The exact value.
  HMOE_HOST_DEVICE explicit operator float() const {
#ifdef __CUDA_ARCH__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#else
    const std::uint32_t magnitude = bits & (sign - 1);
    const float value = magnitude >= infinity
                            ? detail::bits_as<float>(detail::float_infinity_bits | (magnitude << 13))
                            : detail::widen_magnitude<10, 15>(magnitude);
    return (bits & sign) != 0 ? -value : value;
#endif
  }

 private:
  static constexpr std::uint32_t sign = 0x8000;
  static constexpr std::uint32_t infinity = 0x7c00;
};

/// OCP FP8 E4M3: no infinity, and a largest value of 448. Conversion saturates, and rounds to nearest even.
struct float8_e4m3 {
  /// The encoding, with the sign in the highest bit.
  std::uint8_t bits;

  /// Leaves the bits uninitialised, as for a `float`.
  float8_e4m3() = default;
  /// Rounds `value`. A NaN stays one, and magnitudes past the range become 448.
  HMOE_HOST_DEVICE explicit float8_e4m3(float value) {
    const auto wide = detail::bits_as<std::uint32_t>(value);
    const std::uint32_t magnitude = wide & detail::float_magnitude_mask;
    const std::uint32_t rounded = detail::smaller(detail::narrow_magnitude<3, 7>(magnitude), nan - 1);
    bits = static_cast<std::uint8_t>(
        magnitude > detail::float_infinity_bits ? +nan : ((wide >> 24) & sign) | rounded);
  }
  /// The exact value.
  HMOE_HOST_DEVICE explicit operator float() const {
    const std::uint32_t magnitude = bits & (sign - 1);
    const float value = magnitude == nan ? detail::bits_as<float>(+detail::float_magnitude_mask)
                                         : detail::widen_magnitude<3, 7>(magnitude);
    return (bits & sign) != 0 ? -value : value;
  }

 private:
  static constexpr std::uint32_t sign = 0x80;
  static constexpr std::uint32_t nan = 0x7f;
};

/// The types that rows and logits may have, const or not.
template <class T>
concept element =
    std::same_as<std::remove_const_t<T>, float> || std::same_as<std::remove_const_t<T>, float16> ||
    std::same_as<std::remove_const_t<T>, bfloat16>;

}  // namespace hmoe
