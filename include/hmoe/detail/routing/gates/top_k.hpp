// The rule of the top-k gates, with given ids, expert scales, and identity and skip experts.
#pragma once

#include <cstdint>

#include <hmoe/detail/routing/expert_sums.hpp>
#include <hmoe/detail/routing/gates/top_k_checks.hpp>
#include <hmoe/detail/routing/gates/top_k_choice.hpp>

namespace hmoe::detail {

/// The forward pass of most models needs none of this, so it keeps the smaller kernels of `top_k_rule`.
struct full_top_k_rule {
  top_k_rule plain;
  choice_terms scale_terms{};  ///< Of the expert scales' gradient, if that is wanted.

  template <class Token>
  HMOE_DETAIL_LANES void choose(Token& token, const gate_call& call) const {
    const gates::top_k& gate = plain.gate;
    const auto logits = token.load_logits(call.logits);
    const auto ids = choices(token, call, logits);
    const auto weights =
        fully_scaled(token, ids, plain.weigh.weights_at(token, logits, picked(token, logits, ids)));
    if (is_given(gate.chosen_ids)) token.store_choices(gate.chosen_ids.row(token.index()), ids);
    if (gate.identity_experts > 0) {
      const float sum =
          token.sum([identity = identity_ids(call)](auto id, auto w) { return identity.pick(id, w, 0.0F); },
                    ids, weights);
      token.store_one(gate.identity_weights.data + token.index(), token.saw_nan() ? +float_nan : sum);
    }
    const id_range at_home{identity_ids(call).first, call.experts};
    const auto sent = token.map([at_home](auto id) { return at_home.pick(id, +no_expert, id); }, ids);
    call.write(token, sent,
               token.map(
                   [experts = call.experts](auto id, auto w) {
                     return where(id == +no_expert, 0.0F, id_range{0, experts}.pick(id, w, +float_nan));
                   },
                   sent, weights));
  }

  template <class Token>
  HMOE_DETAIL_LANES void no_choices(Token& token) const {
    const gates::top_k& gate = plain.gate;
    if (is_given(gate.chosen_ids))
      token.store_choices(gate.chosen_ids.row(token.index()), token.per_choice(+no_expert));
    if (gate.identity_experts > 0) token.store_one(gate.identity_weights.data + token.index(), 0.0F);
  }

  HMOE_HOST_DEVICE bool weighs_more_than_choices() const { return plain.gate.identity_experts > 0; }

  template <class Token, class Kept>
  HMOE_DETAIL_LANES auto gradient(Token& token, const gate_call& call, const Kept& kept) const {
    const gates::top_k& gate = plain.gate;
    const auto logits = token.load_logits(call.logits);
    // A choice that was dropped or stayed at home may still matter, so its id is found again.
    const bool needs_all = plain.weigh.couples_choices() || gate.identity_experts > 0;
    const auto ids = kept.complete || !needs_all ? kept.ids : choices(token, call, logits);
    auto of_weights = kept.gradient;
    if (gate.identity_experts > 0) {
      of_weights =
          token.map([identity = identity_ids(call), of_sum = gate.identity_weights_gradient[token.index()]](
                        auto id, auto g) { return identity.pick(id, of_sum, g); },
                    ids, of_weights);
    }
    const auto chosen_logits = picked(token, logits, ids);
    const auto weights = plain.weigh.weights_at(token, logits, chosen_logits);
    if (scale_terms.ids.data != nullptr) {
      scale_terms.store(token, ids,
                        token.map([scale = token.saw_nan() ? +float_nan : gate.scale](
                                      auto w, auto g) { return times(times(w, scale), g); },
                                  weights, of_weights));
    }
    return plain.weigh.gradient_at(token, logits, ids, chosen_logits, weights,
                                   fully_scaled(token, ids, of_weights));
  }

  template <class Token>
  HMOE_DETAIL_LANES void no_gradient(Token& token) const {
    if (scale_terms.ids.data != nullptr)
      scale_terms.store(token, token.per_choice(+no_expert), token.per_choice(0.0F));
  }

  /// The ids from `first` up to `end`.
  struct id_range {
    std::int32_t first;
    std::int32_t end;

    template <class I, class Inside, class Outside>
    HMOE_DETAIL_LANES auto pick(const I& id, const Inside& inside, const Outside& outside) const {
      return where(id < first, outside, where(id < end, inside, outside));
    }
  };

  HMOE_HOST_DEVICE id_range identity_ids(const gate_call& call) const {
    const std::int32_t end = call.experts - plain.gate.skip_experts;
    return {end - plain.gate.identity_experts, end};
  }

  template <class Token, class Row>
  HMOE_DETAIL_LANES auto choices(Token& token, const gate_call& call, const Row& logits) const {
    if (!is_given(plain.gate.given_ids)) return plain.select(token, call, logits);
    const std::int32_t* const given = given_row(plain.gate, token.index());
    return given == nullptr ? token.per_choice(INT32_MAX) : token.load_choices(given);
  }

  /// The choices' logits. A given `no_expert` has minus infinity, and so no share in any sum.
  template <class Token, class Row, class Ids>
  HMOE_DETAIL_LANES static auto picked(Token& token, const Row& logits, const Ids& ids) {
    return token.map([](auto id, auto z) { return where(id < 0, -float_infinity, z); }, ids,
                     token.lookup(logits, ids));
  }

  template <class Token, class Ids, class Values>
  HMOE_DETAIL_LANES Values fully_scaled(Token& token, const Ids& ids, const Values& values) const {
    const gates::top_k& gate = plain.gate;
    if (gate.expert_scales.data == nullptr) return scaled(token, values, gate.scale);
    return token.map([scale = gate.scale](auto value, auto own) { return times(times(value, scale), own); },
                     values, token.lookup(token.load_experts(gate.expert_scales.data), ids));
  }
};

template <class Backend>
void route_gate(const any_scope<Backend>& scope, const gates::top_k& gate, const gate_call& call) {
  const top_k_rule plain = checked_rule(scope.backend(), gate, call);
  check_forward_arrays(scope.backend(), gate, call);
  if (is_given(gate.given_ids) || is_given(gate.chosen_ids) || gate.expert_scales.size != 0 ||
      gate.identity_experts != 0 || gate.skip_experts != 0) {
    choose_with(scope, full_top_k_rule{plain}, call, gate.groups);
  } else {
    choose_with(scope, plain, call, gate.groups);
  }
}

template <class Backend>
void differentiate_gate(Backend& backend, const gates::top_k& gate, const gradient_call& call) {
  full_top_k_rule rule{checked_rule(backend, gate, call)};
  check_backward_arrays(backend, gate, call);
  const bool learns_scales = gate.expert_scales_gradient.size != 0;
  scratch_frame frame(backend.scratch());
  if (learns_scales) {
    rule.scale_terms = {frame.take_matrix<std::int32_t>(call.tokens(), call.k()),
                        frame.take_matrix<float>(call.tokens(), call.k())};
  }
  differentiate_with(backend, rule, call, gate.groups);
  if (learns_scales) sum_by_expert(backend, rule.scale_terms, gate.expert_scales_gradient);
}

}  // namespace hmoe::detail
