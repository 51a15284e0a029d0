// How a top-k gate chooses, and its forward pass when it has no arrays but a bias.
#pragma once

#include <cstdint>

#include <hmoe/detail/routing/gate_parts.hpp>
#include <hmoe/routing/gates/top_k.hpp>

namespace hmoe::detail {

struct top_k_rule {
  gates::top_k gate;
  score_function ranking;  ///< The score that the bias is added to; `softmax_of_top_k` stands for the logits.
  score_weights weigh;
  std::int32_t group_width;

  template <class Token>
  HMOE_DETAIL_LANES void choose(Token& token, const gate_call& call) const {
    const auto logits = token.load_logits(call.logits);
    const auto ids = select(token, call, logits);
    call.write(token, ids, scaled(token, weigh.weights(token, logits, ids), gate.scale));
  }

  template <class Token, class Row>
  HMOE_DETAIL_LANES auto select(Token& token, const gate_call& call, const Row& logits) const {
    const bool biased = has_bias(token);
    auto keys = biased ? biased_keys(token, logits) : keys_of(token, logits);
    if (gate.top_groups < gate.groups) keys = in_best_groups(token, logits, keys, biased);
    return token.top(keys, call.k());
  }

  /// A bias of zeros, with which training starts, counts as none, so that the logits themselves decide.
  template <class Token>
  HMOE_DETAIL_LANES bool has_bias(Token& token) const {
    if (gate.bias.data == nullptr) return false;
    const auto one_unless_zero = [](auto b) { return where(b == 0.0F, 0.0F, 1.0F); };
    return gate.bias[0] != 0 || token.sum(one_unless_zero, token.load_experts(gate.bias.data)) != 0;
  }

  /// The scores of `some` of the token's logits.
  template <class Token, class Row, class Some>
  HMOE_DETAIL_LANES Some scores(Token& token, const Row& logits, const Some& some) const {
    if (ranking == score_function::softmax_of_top_k) return some;
    return is_elementwise(ranking) ? elementwise_scores(token, ranking, some)
                                   : softmax_at(token, logits, some);
  }

  template <class Token, class Row>
  HMOE_DETAIL_LANES auto biased_keys(Token& token, const Row& logits) const {
    const auto bias = token.load_experts(gate.bias.data);
    return token.map([](auto z, auto s, auto b) { return key_of(where(is_number(z), s + b, z)); }, logits,
                     scores(token, logits, logits), bias);
  }

  /// Values that sort as the sums of the scores of the logits `first` and `second` do. A sum that underflows
  /// gives way to its logarithm, which is negative, and one that rounds to 2 to minus that of what it lacks.
  template <class Token, class Row, class Some>
  HMOE_DETAIL_LANES Some pair_scores(Token& token, const Row& logits, const Some& first,
                                     const Some& second) const {
    const auto sums = pair_sums(token, scores(token, logits, first), scores(token, logits, second));
    constexpr float least_sum = 1e-30F;  // a term that underflowed is below the last place of this
    const float ceiling = ranking == score_function::sqrt_softplus ? +float_infinity : 2.0F;
    const auto one_if_rounded = [ceiling](auto sum) {
      return where(sum < +least_sum, 1.0F, where(sum < ceiling, 0.0F, 1.0F));
    };
    if (ranking == score_function::softmax_of_top_k || token.sum(one_if_rounded, sums) == 0) return sums;
    return token.map(
        [ceiling, rate = tail_rate(ranking),
         offset = ranking == score_function::softmax ? peak_of(token, logits) : 0.0F](auto sum, auto a,
                                                                                      auto b) {
          const auto gap = times(b - a, rate);
          const auto lesser_term = softplus(gap, decay(gap));
          return where(sum < +least_sum, times(a - offset, rate) + lesser_term,
                       where(sum < ceiling, sum, b - lesser_term));
        },
        sums, first, second);
  }

  template <class Token, class Some>
  HMOE_DETAIL_LANES static Some pair_sums(Token& token, const Some& first, const Some& second) {
    return token.map([](auto a, auto b) { return a + where(is_number(b), b, 0.0F); }, first, second);
  }

  template <class Token, class Row, class Keys>
  HMOE_DETAIL_LANES Keys in_best_groups(Token& token, const Row& logits, const Keys& keys,
                                        bool biased) const {
    const auto best = token.group_best(keys, group_width);
    auto group_keys = best.first;
    if (gate.group_score == group_score::sum_top2) {
      const auto value = [](auto key) { return value_of(key); };
      const auto first = token.map(value, best.first);
      const auto second = token.map(value, best.second);
      group_keys =
          token.map([](auto key, auto sum) { return where(key == +nan_key, key, key_of(sum)); }, best.first,
                    biased ? pair_sums(token, first, second) : pair_scores(token, logits, first, second));
    }
    const std::int32_t last = token.at(token.top(group_keys, gate.top_groups), gate.top_groups - 1);
    const auto ceilings = token.map_at(
        [last, cutoff = token.at(group_keys, last)](auto group, auto key) {
          return where(key > where(group > last, cutoff, cutoff - 1), INT32_MAX, +excluded_key);
        },
        group_keys);
    return token.map([](auto key, auto ceiling) { return smaller(key, ceiling); }, keys,
                     token.spread(ceilings, group_width));
  }
};

template <>
inline constexpr bool is_latency_critical_rule<top_k_rule> = true;

template <class Backend>
top_k_rule checked_rule(Backend& backend, const gates::top_k& gate, const gate_call& call) {
  require_enumerator("score", gate.score, score_function::sqrt_softplus);
  require_enumerator("bias_on", gate.bias_on, bias_target::logits);
  require_enumerator("group_score", gate.group_score, group_score::sum_top2);
  require_finite("scale", gate.scale);
  require_distinct_choices(call);
  const std::int32_t width = checked_group_width(call, "groups", gate.groups);
  require_in_range("top_groups", gate.top_groups, 1, gate.groups);
  require(call.k() <= gate.top_groups * width, "k (the columns of routing.ids) is ", call.k(),
          ", but top_groups (", gate.top_groups, ") groups hold only ", gate.top_groups * width, " experts.");
  const bool grouped = gate.top_groups < gate.groups;
  require(!grouped || gate.group_score == group_score::max || width >= 2,
          "group_score is sum_top2, but each of the ", gate.groups, " groups has only 1 expert.");
  check_optional(backend, "bias", gate.bias, call.experts);
  // Where the largest logit is sure to be chosen, the weights need no look at the others.
  const bool sum_cancels = gate.score == score_function::softmax && gate.renormalize && !grouped &&
                           gate.bias.size == 0 && !is_given(gate.given_ids);
  return {gate,
          gate.bias_on == bias_target::logits ? score_function::softmax_of_top_k : gate.score,
          {sum_cancels ? score_function::softmax_of_top_k : gate.score, gate.renormalize},
          width};
}

}  // namespace hmoe::detail
