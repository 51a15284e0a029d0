// The loops over tokens that run a gate's rule, forward and backward.
#pragma once

#include <cstdint>

#include <hmoe/detail/routing/checks.hpp>
#include <hmoe/detail/routing/entry_points.hpp>
#include <hmoe/detail/routing/exchange_check.hpp>
#include <hmoe/detail/routing/scores.hpp>

namespace hmoe::detail {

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

/// A token's choices as the backward pass finds them.
template <class Ids, class Gradient>
struct kept_choices {
  Ids ids;
  Gradient gradient;  ///< 0 where dropped.
  bool complete;      ///< Whether none was dropped.
};

template <class Rule>
inline constexpr bool is_latency_critical_rule = false;

/// Calls `rule.choose(token, call)` on real tokens, and `rule.no_choices(token)`, if there is one, on
/// padding.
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
      if constexpr (requires { rule.no_choices(token); }) rule.no_choices(token);
    }
  }
};

/// Calls `rule.gradient(token, call, kept)` on tokens that kept a choice, and `rule.no_gradient(token)`, if
/// there is one, on the others. If `rule.weighs_more_than_choices()`, every real token has a gradient.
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
    bool has_gradient = kept != 0.0F;
    if constexpr (requires { rule.weighs_more_than_choices(); })
      has_gradient |= rule.weighs_more_than_choices();
    if (!has_gradient || !real) {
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
