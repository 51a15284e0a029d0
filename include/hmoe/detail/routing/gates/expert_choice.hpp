// The expert-choice gate: a capacity over all pairs of token and expert.
#pragma once

#include <cstdint>

#include <hmoe/detail/routing/gate_parts.hpp>
#include <hmoe/detail/routing/shared_quota.hpp>
#include <hmoe/routing/gates/expert_choice.hpp>

namespace hmoe::detail {

/// Marks a pair that was not taken; no probability is negative.
inline constexpr float not_taken = -1;

struct write_probabilities {
  static constexpr bool is_latency_critical = false;
  gate_call call;
  any_matrix probabilities;

  template <class Token>
  HMOE_DETAIL_LANES void operator()(Token& token) const {
    token.store(probabilities, call.is_real(token.index()) ? softmax(token, token.load(call.logits))
                                                           : token.per_expert(+not_taken));
  }
};

/// Every (token, expert) pair, in its expert's bin.
struct token_expert_pairs {
  vector_view<float> probabilities;
  std::int32_t experts;

  HMOE_HOST_DEVICE std::int64_t size() const { return probabilities.size; }
  HMOE_HOST_DEVICE std::int32_t bin(std::int64_t i) const {
    return probabilities[i] < 0 ? -1 : static_cast<std::int32_t>(i) % experts;
  }
  HMOE_HOST_DEVICE std::uint32_t priority(std::int64_t i) const {
    return bits_as<std::uint32_t>(probabilities[i]);
  }
};

struct mark_refused_pairs {
  admission<token_expert_pairs> admitted;

  HMOE_HOST_DEVICE void operator()(std::int64_t i) const {
    if (admitted.items.bin(i) >= 0 && !admitted.admits(i)) admitted.items.probabilities[i] = not_taken;
  }
};

struct choose_taken_rule {
  any_matrix probabilities;
  exchange_check check;

  template <class Token>
  HMOE_DETAIL_LANES void choose(Token& token, const gate_call& call) const {
    token.load_logits(call.logits);  // only so that a NaN reaches the weights
    const auto taken = token.load(probabilities);
    const auto ids = largest(token, taken, call.k());
    write_above(token, call, ids, token.lookup(taken, ids), +not_taken);
    if (check.failed()) call.write(token, ids, token.per_choice(+float_nan));
  }
};

template <class Backend>
void route_gate(const any_scope<Backend>& scope, const gates::expert_choice& gate, const gate_call& call) {
  Backend& backend = scope.backend();
  require_distinct_choices(call);
  require(gate.factor > 0, "factor is ", gate.factor, "; it must be above 0.");
  const capacity_formula formula{checked_decimal("factor", gate.factor), 0, call.experts};
  require_in_range("tokens x experts, for the expert-choice gate,", call.tokens() * call.experts, 0,
                   limits::rows);

  scratch_frame frame(backend.scratch());
  const token_expert_pairs pairs{frame.take<float>(call.tokens() * call.experts), call.experts};
  const any_matrix probabilities{pairs.probabilities.data, call.experts};
  for_each_token(backend, call.work(), write_probabilities{call, probabilities});
  const quota room =
      shared_quota(scope, frame, formula, call.tokens(), "the expert-choice gate's factor or experts");
  const auto admitted = admit_best(scope, frame, pairs, call.experts, float_priority_bits, room);
  run(backend, each(pairs.size(), mark_refused_pairs{admitted}));
  choose_with(scope, choose_taken_rule{probabilities, admitted.check}, call);
}

template <class Backend>
void differentiate_gate(Backend& backend, const gates::expert_choice& /*gate*/, const gradient_call& call) {
  differentiate_with(backend, weigh_given_ids{by_probability()}, call);
}

}  // namespace hmoe::detail
