// Rounds a float's bits to narrower formats, and widens them again.
#pragma once

#include <cstdint>

#include <hmoe/detail/values/integer_math.hpp>

namespace hmoe::detail {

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

}  // namespace hmoe::detail
