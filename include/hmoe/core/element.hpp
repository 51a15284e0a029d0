/// @file
/// The narrow floating-point types. Each has the bits of its CUDA and PyTorch namesake, so pointers to
/// those may be cast to these.
#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

#include <hmoe/core/config.hpp>
#include <hmoe/core/ieee_math.hpp>

namespace hmoe {
namespace detail {

inline constexpr int float_mantissa_bits = 23;
inline constexpr int float_exponent_bias = 127;
inline constexpr std::uint32_t float_magnitude_mask = 0x7fffffffU;
inline constexpr std::uint32_t float_infinity_bits = 0x7f800000U;

/// Drops the low `shift` bits, rounding to nearest, ties to even.
HMOE_HOST_DEVICE constexpr std::uint32_t shift_to_nearest_even(std::uint32_t bits, int shift) {
  return (bits + ((1U << (shift - 1)) - 1) + ((bits >> shift) & 1U)) >> shift;
}

/// A narrower format, in terms of a float's bits.
template <int Mantissa, int Bias>
struct narrow_format {
  static constexpr int dropped_bits = float_mantissa_bits - Mantissa;
  static constexpr std::uint32_t rebias = std::uint32_t{float_exponent_bias - Bias} << float_mantissa_bits;
  static constexpr std::uint32_t least_normal = rebias + (1U << float_mantissa_bits);
  /// The float whose last place is one subnormal step: adding it makes the hardware do the rounding.
  static constexpr std::uint32_t subnormal_rounder = rebias + ((dropped_bits + 1U) << float_mantissa_bits);
};

/// A float's magnitude in a format with these mantissa bits and bias. The caller handles overflow and NaN.
template <int Mantissa, int Bias>
HMOE_HOST_DEVICE inline std::uint32_t narrow_magnitude(std::uint32_t magnitude) {
  using format = narrow_format<Mantissa, Bias>;
  if (magnitude >= format::least_normal)
    return shift_to_nearest_even(magnitude - format::rebias, format::dropped_bits);
  const std::uint32_t rounder = format::subnormal_rounder;
  return bits_as<std::uint32_t>(bits_as<float>(magnitude) + bits_as<float>(rounder)) - rounder;
}

/// The inverse, for finite values.
template <int Mantissa, int Bias>
HMOE_HOST_DEVICE inline float widen_magnitude(std::uint32_t magnitude) {
  using format = narrow_format<Mantissa, Bias>;
  constexpr float step = 1.0F / static_cast<float>(1U << (Bias - 1 + Mantissa));
  if (magnitude < (1U << Mantissa)) return static_cast<float>(magnitude) * step;
  return bits_as<float>((magnitude << format::dropped_bits) + format::rebias);
}

/// The NaN that GPUs produce in both 16-bit formats.
inline constexpr std::uint16_t nan16 = 0x7fff;

}  // namespace detail

/// 8 exponent and 7 mantissa bits. Conversion rounds to nearest, ties to even.
struct bfloat16 {
  std::uint16_t bits;

  bfloat16() = default;
  HMOE_HOST_DEVICE explicit bfloat16(float value) {
    const auto wide = detail::bits_as<std::uint32_t>(value);
    const bool is_nan = (wide & detail::float_magnitude_mask) > detail::float_infinity_bits;
    bits = static_cast<std::uint16_t>(is_nan ? +detail::nan16 : detail::shift_to_nearest_even(wide, 16));
  }
  HMOE_HOST_DEVICE explicit operator float() const {
    return detail::bits_as<float>(std::uint32_t{bits} << 16);
  }
};

/// IEEE 754 binary16. Conversion rounds to nearest, ties to even.
struct float16 {
  std::uint16_t bits;

  float16() = default;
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
  std::uint8_t bits;

  float8_e4m3() = default;
  HMOE_HOST_DEVICE explicit float8_e4m3(float value) {
    const auto wide = detail::bits_as<std::uint32_t>(value);
    const std::uint32_t magnitude = wide & detail::float_magnitude_mask;
    const std::uint32_t rounded = detail::smaller(detail::narrow_magnitude<3, 7>(magnitude), nan - 1);
    bits = static_cast<std::uint8_t>(
        magnitude > detail::float_infinity_bits ? +nan : ((wide >> 24) & sign) | rounded);
  }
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

namespace detail {

/// An element type as a value, so that code which only moves rows is compiled once.
enum class element_type : std::uint8_t { f32, f16, bf16 };

template <element T>
inline constexpr element_type type_of = std::same_as<std::remove_const_t<T>, float>     ? element_type::f32
                                        : std::same_as<std::remove_const_t<T>, float16> ? element_type::f16
                                                                                        : element_type::bf16;

/// Calls `visitor` with a value of the type.
template <class Visitor>
auto with_element(element_type type, const Visitor& visitor) {
  if (type == element_type::f32) return visitor(float{});
  if (type == element_type::f16) return visitor(float16{});
  return visitor(bfloat16{});
}

constexpr std::int64_t size_of(element_type type) { return type == element_type::f32 ? 4 : 2; }

constexpr const char* name_of(element_type type) {
  if (type == element_type::f32) return "float32";
  return type == element_type::f16 ? "float16" : "bfloat16";
}

}  // namespace detail
}  // namespace hmoe
