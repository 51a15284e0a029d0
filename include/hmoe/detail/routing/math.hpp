// The functions that gates need, to about two units in the last place. The C library's and CUDA's differ from
// each other, which would let the executors choose different experts.
#pragma once

#include <cstdint>

#include <hmoe/core/element.hpp>
#include <hmoe/detail/routing/lanes.hpp>

namespace hmoe::detail {

inline constexpr float ln_2 = 0.693147182F;

/// e^x for x <= 0. It is 0 for NaN, and where the result would be close to subnormal.
template <class F>
HMOE_DETAIL_LANES F exp_nonpositive(const F& x) {
  constexpr float log2_e = 1.44269504F;
  constexpr float ln_2_remainder = -1.90465430e-9F;
  constexpr float underflow = -86.5F;
  constexpr float rounder = 12582912.0F;  // 1.5 * 2^23: a sum with it holds a whole number in its low bits
  const F shifted = fused(x, log2_e, rounder);
  const F power = shifted - rounder;
  const F rest = fused(power, -ln_2_remainder, fused(power, -ln_2, x));
  const F series = polynomial(rest, 1.0F, 1.0F, 1.0F / 2, 1.0F / 6, 1.0F / 24, 1.0F / 120, 1.0F / 720);
  const auto bits =
      lane_bits<std::uint32_t>(series) + (lane_bits<std::uint32_t>(shifted) << float_mantissa_bits);
  return where(x >= underflow, lane_bits<float>(bits), 0.0F);
}

/// Minus the natural logarithm of a positive normal number.
template <class F>
HMOE_DETAIL_LANES F minus_log(const F& x) {
  constexpr std::int32_t root_half_bits = 0x3f3504f3;
  const auto bits = lane_bits<std::int32_t>(x);
  const auto power = (bits - root_half_bits) >> float_mantissa_bits;
  const F near_one = lane_bits<float>(bits - (power << float_mantissa_bits));
  const F s = quotient(1.0F - near_one, near_one + 1.0F);
  // The series of 2 atanh(s), which is log((1 + s) / (1 - s)), for |s| below 0.18.
  return fused(s, polynomial(times(s, s), 2.0F, 2.0F / 3, 2.0F / 5, 2.0F / 7), times(to_float(power), -ln_2));
}

/// A softmax's numerator. Logits of plus infinity share the mass, and NaN has none.
template <class F, class Peak>
HMOE_DETAIL_LANES F exp_below(const F& logit, const Peak& peak) {
  return exp_nonpositive(where(logit == peak, 0.0F, logit - peak));
}

/// e^-|x|, from which the sigmoid and the softplus both follow. A CPU overlaps short loops better than long
/// ones, so rows compute it in a pass of its own.
template <class F>
HMOE_DETAIL_LANES F decay(const F& x) {
  return exp_nonpositive(minus_magnitude(x));
}

/// Below this logit 1 + e^x rounds to 1, so the sigmoid and the softplus are e^x.
inline constexpr float exponential_sigmoid_below = -17;

/// 0 for NaN.
template <class F>
HMOE_DETAIL_LANES F sigmoid(const F& x, const F& decayed) {
  return quotient(where(x >= 0.0F, 1.0F, decayed), decayed + 1.0F);
}
template <class F>
HMOE_DETAIL_LANES F sigmoid(const F& x) {
  return sigmoid(x, decay(x));
}

/// log(1 + e^x); 0 for NaN.
template <class F>
HMOE_DETAIL_LANES F softplus(const F& x, const F& decayed) {
  const F s = quotient(decayed, decayed + 2.0F);
  // The series of 2 atanh(s) again, now for s up to 1/3.
  return fused(s, polynomial(times(s, s), 2.0F, 2.0F / 3, 2.0F / 5, 2.0F / 7, 2.0F / 9, 2.0F / 11),
               larger(F(0.0F), x));
}

/// What `sqrt_softplus` takes the decay of. Where the softplus is e^x its root is e^(x / 2), which underflows
/// much later.
template <class F>
HMOE_DETAIL_LANES F sqrt_softplus_exponent(const F& x) {
  return where(x < +exponential_sigmoid_below, times(x, 0.5F), x);
}

/// 0 for NaN. Plus infinity counts as the largest float, so that such scores can be normalised.
template <class F>
HMOE_DETAIL_LANES F sqrt_softplus(const F& x, const F& decayed) {
  return where(x < +exponential_sigmoid_below, decayed,
               square_root(smaller(softplus(x, decayed), F(+float_largest))));
}

/// The slope of the logarithm of `sqrt_softplus`.
template <class F>
HMOE_DETAIL_LANES F log_sqrt_softplus_slope(const F& x) {
  const F decayed = decay(x);
  return times(
      where(x < +exponential_sigmoid_below, 1.0F, quotient(sigmoid(x, decayed), softplus(x, decayed))), 0.5F);
}

/// The standard normal density; 0 for NaN.
template <class F>
HMOE_DETAIL_LANES F normal_density(const F& x) {
  constexpr float at_zero = 0.398942280F;
  return times(exp_nonpositive(times(times(x, x), -0.5F)), at_zero);
}

/// The standard normal distribution function, within 1e-7 (Abramowitz and Stegun, 26.2.17); 0 for NaN.
template <class F>
HMOE_DETAIL_LANES F normal_below(const F& x) {
  const F t = quotient(1.0F, fused(minus_magnitude(x), -0.2316419F, 1.0F));
  const F tail = times(normal_density(x), polynomial(t, 0.0F, 0.319381530F, -0.356563782F, 1.781477937F,
                                                     -1.821255978F, 1.330274429F));
  return where(x >= 0.0F, 1.0F - tail, where(x < 0.0F, tail, 0.0F));
}

/// What to divide by so that values which sum to 0 stay as they are.
HMOE_DETAIL_LANES float divisor_for(float sum) { return sum == 0.0F ? 1.0F : sum; }

}  // namespace hmoe::detail
