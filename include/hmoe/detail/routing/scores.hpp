// A token's scores, the weights of its choices, and their gradients.
#pragma once

#include <cstdint>

#include <hmoe/detail/routing/math.hpp>
#include <hmoe/detail/routing/token.hpp>
#include <hmoe/routing/options.hpp>

namespace hmoe::detail {

template <class Token, class Row>
HMOE_DETAIL_LANES auto keys_of(Token& token, const Row& values) {
  return token.map([](auto value) { return key_of(value); }, values);
}

template <class Token, class Row>
HMOE_DETAIL_LANES auto decays(Token& token, const Row& values) {
  return token.map([](auto x) { return decay(x); }, values);
}

template <class Token, class Row>
HMOE_DETAIL_LANES auto sigmoids(Token& token, const Row& logits) {
  return token.map([](auto z, auto decayed) { return sigmoid(z, decayed); }, logits, decays(token, logits));
}

/// Whether each expert's score depends on its own logit alone.
HMOE_DETAIL_LANES bool is_elementwise(score_function score) {
  return score == score_function::sigmoid || score == score_function::sqrt_softplus;
}

/// At very low logits, a score is the exponential of this times the logit.
HMOE_DETAIL_LANES float tail_rate(score_function score) {
  return score == score_function::sqrt_softplus ? 0.5F : 1.0F;
}

template <class Token, class Row>
HMOE_DETAIL_LANES auto elementwise_scores(Token& token, score_function score, const Row& logits) {
  if (score == score_function::sigmoid) return sigmoids(token, logits);
  return token.map([](auto z, auto decayed) { return sqrt_softplus(z, decayed); }, logits,
                   token.map([](auto z) { return decay(sqrt_softplus_exponent(z)); }, logits));
}

template <class Token, class Row>
HMOE_DETAIL_LANES auto scaled(Token& token, const Row& values, float factor) {
  return token.map([factor](auto value) { return times(value, factor); }, values);
}

template <class Token, class Row>
HMOE_DETAIL_LANES float sum_of_products(Token& token, const Row& a, const Row& b) {
  return token.sum([](auto x, auto y) { return times(x, y); }, a, b);
}

template <class Token, class Row>
HMOE_DETAIL_LANES auto normalized(Token& token, const Row& values) {
  const float divisor = divisor_for(token.sum(unchanged{}, values));
  return token.map([divisor](auto value) { return quotient(value, divisor); }, values);
}

/// The peak is finite for a row of minus infinity, which therefore has no mass.
template <class Token, class Row>
HMOE_DETAIL_LANES float peak_of(Token& token, const Row& logits) {
  return token.max(logits, +float_lowest);
}

template <class Token, class Row>
HMOE_DETAIL_LANES auto exps_below(Token& token, const Row& logits, float peak) {
  return token.map([peak](auto z) { return exp_below(z, peak); }, logits);
}

template <class Token, class Row>
HMOE_DETAIL_LANES auto softmax_numerators(Token& token, const Row& logits) {
  return exps_below(token, logits, peak_of(token, logits));
}

/// Elementwise scores times a common factor, which keeps them from underflowing together.
template <class Token, class Row>
HMOE_DETAIL_LANES auto elementwise_numerators(Token& token, score_function score, const Row& logits) {
  const float peak = peak_of(token, logits);
  if (peak >= exponential_sigmoid_below) return elementwise_scores(token, score, logits);
  return token.map([peak, rate = tail_rate(score)](auto z) { return exp_nonpositive(times(z - peak, rate)); },
                   logits);
}

template <class Token, class Row>
HMOE_DETAIL_LANES auto softmax(Token& token, const Row& logits) {
  return normalized(token, softmax_numerators(token, logits));
}

/// The softmax over all `logits`, at those in `picked` alone.
template <class Token, class Row, class Picked>
HMOE_DETAIL_LANES auto softmax_at(Token& token, const Row& logits, const Picked& picked) {
  const float peak = peak_of(token, logits);
  const float divisor = divisor_for(token.sum([peak](auto z) { return exp_below(z, peak); }, logits));
  return token.map([=](auto z) { return quotient(exp_below(z, peak), divisor); }, picked);
}

/// From the gradient of a softmax `p` to that of its logits.
template <class Token, class Row>
HMOE_DETAIL_LANES auto through_softmax(Token& token, const Row& p, const Row& gradient) {
  return token.map(
      [mean = sum_of_products(token, p, gradient)](auto share, auto g) { return times(share, g - mean); }, p,
      gradient);
}

/// Multiplies by the slope of an elementwise score's logarithm.
template <class Token, class Row>
HMOE_DETAIL_LANES auto through_log_score(Token& token, score_function score, const Row& logits,
                                         const Row& gradient) {
  if (score == score_function::sqrt_softplus)
    return token.map([](auto z, auto g) { return times(log_sqrt_softplus_slope(z), g); }, logits, gradient);
  return token.map([](auto z, auto g) { return times(sigmoid(0.0F - z), g); }, logits, gradient);
}

/// The positions of the `count` largest values, best first.
template <class Token, class Row>
HMOE_DETAIL_LANES auto largest(Token& token, const Row& values, std::int32_t count) {
  return token.top(keys_of(token, values), count);
}

/// How the chosen experts' logits become weights.
struct score_weights {
  score_function score = score_function::softmax;
  bool renormalize = false;

  /// Whether a weight depends on which other experts were chosen.
  HMOE_HOST_DEVICE bool couples_choices() const {
    return renormalize || score == score_function::softmax_of_top_k;
  }

  template <class Token, class Row, class Ids>
  HMOE_DETAIL_LANES auto weights(Token& token, const Row& logits, const Ids& ids) const {
    return weights_at(token, logits, token.lookup(logits, ids));
  }

  /// `picked` holds the choices' logits.
  template <class Token, class Row, class Picked>
  HMOE_DETAIL_LANES auto weights_at(Token& token, const Row& logits, const Picked& picked) const {
    if (is_elementwise(score)) {
      return renormalize ? normalized(token, elementwise_numerators(token, score, picked))
                         : elementwise_scores(token, score, picked);
    }
    if (!couples_choices()) return softmax_at(token, logits, picked);
    // Renormalising cancels the sum over all experts, unless a logit of plus infinity leaves others no mass.
    const bool infinite = score == score_function::softmax && peak_of(token, logits) == float_infinity;
    return normalized(token, exps_below(token, picked, infinite ? +float_infinity : peak_of(token, picked)));
  }

  /// From the weights' gradient to the logits'.
  template <class Token, class Row, class Ids, class Gradient>
  HMOE_DETAIL_LANES auto gradient(Token& token, const Row& logits, const Ids& ids,
                                  const Gradient& of_weights) const {
    const auto picked = token.lookup(logits, ids);
    return gradient_at(token, logits, ids, picked, weights_at(token, logits, picked), of_weights);
  }

  /// For a caller that has the choices' logits, `picked`, and their weights, `w`.
  template <class Token, class Row, class Ids, class Short>
  HMOE_DETAIL_LANES auto gradient_at(Token& token, const Row& logits, const Ids& ids, const Short& picked,
                                     const Short& w, const Short& of_weights) const {
    // The gradient of each chosen score's logarithm: normalising is a softmax of those.
    auto of_logs = couples_choices() ? through_softmax(token, w, of_weights)
                                     : token.map([](auto a, auto b) { return times(a, b); }, w, of_weights);
    if (is_elementwise(score)) of_logs = through_log_score(token, score, picked, of_logs);
    const auto direct = token.scatter(ids, of_logs);
    if (is_elementwise(score) || couples_choices()) return direct;
    return token.map(
        [total = token.sum(unchanged{}, of_logs)](auto d, auto p) { return fused(p, -total, d); }, direct,
        softmax(token, logits));
  }
};

HMOE_DETAIL_LANES score_weights by_probability() { return {score_function::softmax}; }
HMOE_DETAIL_LANES score_weights by_softmax_of_picks() { return {score_function::softmax_of_top_k}; }

}  // namespace hmoe::detail
