// Logits as the integers that the balanced assignment works with.
#pragma once

#include <cstdint>

#include <hmoe/core/element.hpp>
#include <hmoe/core/view.hpp>
#include <hmoe/detail/core/steps.hpp>
#include <hmoe/detail/routing/lanes.hpp>

namespace hmoe::detail {

/// A logit of the usual size counts in steps of 2^-30.
inline constexpr int score_fraction_bits = 30;
/// This leaves 12 bits for sums of differences.
inline constexpr double largest_score = 0x1p50;
/// Logits below 2^8 are of the usual size.
inline constexpr int usual_exponents = 8;

/// The binary exponents of a batch's finite logits, zeros aside. Both are minima, so that atomics find them.
struct exponent_range {
  std::int32_t least = float_exponent_bias;
  std::int32_t minus_greatest = float_exponent_bias;

  /// What to multiply logits by. A batch of tiny or huge logits is brought to the usual size, but never
  /// shrunk so far that its smallest lose a bit: the huge ones may be a mask.
  HMOE_HOST_DEVICE double scale() const {
    constexpr int least_exact_exponent = float_mantissa_bits - score_fraction_bits;
    constexpr int double_mantissa_bits = 52;
    constexpr std::int64_t double_exponent_bias = 1023;
    const bool usual = -minus_greatest >= least_exact_exponent && -minus_greatest < usual_exponents;
    const int shift = usual ? 0 : larger(minus_greatest, smaller(least_exact_exponent - least, 0));
    return bits_as<double>((double_exponent_bias + score_fraction_bits + shift) << double_mantissa_bits);
  }
};

struct widen_exponent_range {
  matrix_view<float> logits;
  exponent_range* range;

  HMOE_HOST_DEVICE void operator()(std::int64_t token) const {
    exponent_range own;
    for (std::int64_t e = 0; e < logits.columns; ++e) {
      const std::uint32_t magnitude = bits_as<std::uint32_t>(logits(token, e)) & float_magnitude_mask;
      if (magnitude == 0 || magnitude >= float_infinity_bits) continue;
      const int exponent = static_cast<int>(magnitude >> float_mantissa_bits) - float_exponent_bias;
      own = {smaller(own.least, exponent), smaller(own.minus_greatest, -exponent)};
    }
    atomic_min(&range->least, own.least);
    atomic_min(&range->minus_greatest, own.minus_greatest);
  }
};

/// NaN scores less than minus infinity.
HMOE_HOST_DEVICE inline std::int64_t integer_score(float logit, double scale) {
  if (!is_number(logit)) return static_cast<std::int64_t>(-2 * largest_score);
  return static_cast<std::int64_t>(smaller(larger(logit * scale, -largest_score), +largest_score));
}

}  // namespace hmoe::detail
