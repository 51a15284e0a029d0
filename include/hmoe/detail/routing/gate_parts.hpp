// The parts that gates are built from: scores, weights and their gradients, and the loops over tokens.
#pragma once

#include <cstdint>

#include <hmoe/detail/routing/checks.hpp>
#include <hmoe/detail/routing/entry_points.hpp>
#include <hmoe/detail/routing/exchange_check.hpp>
#include <hmoe/detail/routing/math.hpp>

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

/// The sigmoids times a common factor, which keeps them from underflowing together.
template <class Token, class Row>
HMOE_DETAIL_LANES auto sigmoid_numerators(Token& token, const Row& logits) {
  const float peak = peak_of(token, logits);
  return peak < exponential_sigmoid_below ? exps_below(token, logits, peak) : sigmoids(token, logits);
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

/// Multiplies by the slope of log sigmoid.
template <class Token, class Row>
HMOE_DETAIL_LANES auto through_log_sigmoid(Token& token, const Row& logits, const Row& gradient) {
  return token.map([](auto z, auto g) { return times(sigmoid(0.0F - z), g); }, logits, gradient);
}

/// The positions of the `count` largest values, best first.
template <class Token, class Row>
HMOE_DETAIL_LANES auto largest(Token& token, const Row& values, std::int32_t count) {
  return token.top(keys_of(token, values), count);
}

/// Writes the first `always` choices and those whose weight is above `floor`, and drops the others.
template <class Token, class Ids, class Weights>
HMOE_DETAIL_LANES void write_above(Token& token, const gate_call& call, const Ids& ids,
                                   const Weights& weights, float floor, std::int32_t always = 0) {
  const auto kept = token.map_at(
      [=](auto j, auto id, auto w) { return where(j < always, id, where(w > floor, id, +no_expert)); }, ids,
      weights);
  call.write(token, kept, token.map([floor](auto w) { return where(w > floor, w, 0.0F); }, weights));
}

/// A gradient as it is stored: all NaN for a token with a NaN logit.
template <class Token, class Row>
HMOE_DETAIL_LANES Row showing_nan(Token& token, const Row& gradient) {
  return token.saw_nan() ? token.per_expert(+float_nan) : gradient;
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
    const auto picked = token.lookup(logits, ids);
    if (score == score_function::sigmoid)
      return renormalize ? normalized(token, sigmoid_numerators(token, picked)) : sigmoids(token, picked);
    if (!couples_choices()) return softmax_at(token, logits, picked);
    // Renormalising cancels the sum over all experts, unless a logit of plus infinity leaves others no mass.
    const bool infinite = score == score_function::softmax && peak_of(token, logits) == float_infinity;
    return normalized(token, exps_below(token, picked, infinite ? +float_infinity : peak_of(token, picked)));
  }

  /// From the weights' gradient to the logits'.
  template <class Token, class Row, class Ids, class Gradient>
  HMOE_DETAIL_LANES auto gradient(Token& token, const Row& logits, const Ids& ids,
                                  const Gradient& of_weights) const {
    const auto w = weights(token, logits, ids);
    // The gradient of each chosen score's logarithm: normalising is a softmax of those.
    auto of_logs = couples_choices() ? through_softmax(token, w, of_weights)
                                     : token.map([](auto a, auto b) { return times(a, b); }, w, of_weights);
    if (score == score_function::sigmoid)
      of_logs = through_log_sigmoid(token, token.lookup(logits, ids), of_logs);
    const auto direct = token.scatter(ids, of_logs);
    if (score == score_function::sigmoid || couples_choices()) return direct;
    return token.map(
        [total = token.sum(unchanged{}, of_logs)](auto d, auto p) { return fused(p, -total, d); }, direct,
        softmax(token, logits));
  }
};

HMOE_DETAIL_LANES score_weights by_probability() { return {score_function::softmax}; }
HMOE_DETAIL_LANES score_weights by_softmax_of_picks() { return {score_function::softmax_of_top_k}; }

/// A token's choices as the backward pass finds them.
template <class Ids, class Gradient>
struct kept_choices {
  Ids ids;
  Gradient gradient;  ///< 0 where dropped.
  bool complete;      ///< Whether none was dropped.
};

template <class Rule>
inline constexpr bool is_latency_critical_rule = false;

/// Calls `rule.choose(token, call)` on real tokens.
template <class Rule>
struct choose_tokens {
  static constexpr bool is_latency_critical = is_latency_critical_rule<Rule>;
  Rule rule;
  gate_call call;

  template <class Token>
  HMOE_DETAIL_LANES void operator()(Token& token) const {
    if (call.is_real(token.index())) {
      rule.choose(token, call);
    } else {
      call.write(token, token.per_choice(+no_expert), token.per_choice(0.0F));
    }
  }
};

/// Calls `rule.gradient(token, call, kept)` on tokens that kept a choice, and `rule.no_gradient(token)`, if
/// there is one, on the others.
template <class Rule>
struct differentiate_tokens {
  static constexpr bool is_latency_critical = false;
  Rule rule;
  gradient_call call;

  template <class Token>
  HMOE_DETAIL_LANES void operator()(Token& token) const {
    const auto ids = token.load_choices(call.choices.ids.row(token.index()));
    const auto if_kept = [experts = call.experts](auto id, auto value) {
      return where(id < 0, 0.0F, where(id < experts, value, 0.0F));
    };
    const float kept = token.sum([if_kept](auto id) { return if_kept(id, 1.0F); }, ids);
    const bool real = call.is_real(token.index());
    if (kept == 0.0F || !real) {
      if (real) token.load_logits(call.logits);
      token.store(call.logits_gradient, showing_nan(token, token.per_expert(0.0F)));
      if constexpr (requires { rule.no_gradient(token); }) rule.no_gradient(token);
      return;
    }
    const auto gradient =
        token.map(if_kept, ids, token.load_choices(call.weights_gradient.row(token.index())));
    const kept_choices<decltype(ids), decltype(gradient)> choices{ids, gradient, kept == to_float(call.k())};
    token.store(call.logits_gradient, showing_nan(token, rule.gradient(token, call, choices)));
  }
};

template <class Backend, class Rule>
void choose_with(const any_scope<Backend>& scope, const Rule& rule, const gate_call& call,
                 std::int64_t longest_short_row = 0) {
  for_each_token(scope.backend(), call.work(longest_short_row), choose_tokens<Rule>{rule, call});
}

template <class Backend, class Rule>
void differentiate_with(Backend& backend, const Rule& rule, const gradient_call& call,
                        std::int64_t longest_short_row = 0) {
  for_each_token(backend, call.work(longest_short_row), differentiate_tokens<Rule>{rule, call});
}

/// The rule for ids that are already chosen, by whatever means.
struct weigh_given_ids {
  score_weights weigh;
  exchange_check check{};

  template <class Token>
  HMOE_DETAIL_LANES void choose(Token& token, const gate_call& call) const {
    const auto ids = token.load_choices(call.choices.ids.row(token.index()));
    const auto weights = weigh.weights(token, token.load_logits(call.logits), ids);
    call.write(token, ids, check.failed() ? token.per_choice(+float_nan) : weights);
  }
  template <class Token, class Kept>
  HMOE_DETAIL_LANES auto gradient(Token& token, const gate_call& call, const Kept& kept) const {
    // A dropped choice shaped the other weights, and its id cannot be found again.
    if (weigh.couples_choices() && !kept.complete) return token.per_expert(+float_nan);
    return weigh.gradient(token, token.load_logits(call.logits), kept.ids, kept.gradient);
  }
};

/// The backward pass of a gate whose weights are the softmax over choices that depend on other tokens.
template <class Backend>
void differentiate_final_choices(Backend& backend, const char* gate, const gradient_call& call) {
  for (std::int64_t token = 0; backend.host_can_read && token < call.tokens(); ++token) {
    std::int32_t dropped = 0;
    for (std::int32_t j = 0; j < call.k(); ++j) dropped += call.choices.ids(token, j) < 0 ? 1 : 0;
    require(
        dropped == 0 || dropped == call.k() || !call.is_real(token), "token ", token,
        " has lost a choice, but the ", gate,
        " gate's gradient needs them all; give route_backward a copy of the ids from before apply_capacity.");
  }
  differentiate_with(backend, weigh_given_ids{by_softmax_of_picks()}, call);
}

struct zero_gradient {
  gradient_call call;
  HMOE_HOST_DEVICE void operator()(std::int64_t i) const {
    call.logits_gradient.write(i / call.experts, i % call.experts, 0);
  }
};

/// The backward pass of a gate whose weights are constants.
template <class Backend>
void differentiate_constant(Backend& backend, const gradient_call& call) {
  run(backend, each(call.tokens() * call.experts, zero_gradient{call}));
}

}  // namespace hmoe::detail
