/// @file
/// Expert-choice routing, of Zhou et al.
#pragma once

#include <cstdint>

#include <hmoe/detail/routing/decimal.hpp>
#include <hmoe/detail/routing/parts.hpp>

namespace hmoe {
namespace gates {

/// Each expert takes the `ceil(tokens * factor / experts)` tokens that give it the highest probability, which
/// is their weight; padding counts among the tokens. A token taken by more than k experts keeps its k best,
/// so k equal to the number of experts loses none.
struct expert_choice {
  double factor = 1;  ///< The mean number of experts per token.
};

}  // namespace gates

namespace detail {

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
struct token_offers {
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

struct strike_refused_offers {
  admission<token_offers> verdict;

  HMOE_HOST_DEVICE void operator()(std::int64_t i) const {
    if (verdict.items.bin(i) >= 0 && !verdict.admits(i)) verdict.items.probabilities[i] = not_taken;
  }
};

struct list_takers_rule {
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

template <class Scope>
void route_gate(Scope& scope, const gates::expert_choice& gate, const gate_call& call) {
  auto& backend = backend_in(scope);
  require_distinct_choices(call);
  require(gate.factor > 0, "factor is ", gate.factor, "; it must be above 0.");
  const capacity_formula formula{checked_decimal("factor", gate.factor), 0, call.experts};
  require_in_range("tokens x experts, for the expert-choice gate,", call.tokens() * call.experts, 0,
                   limits::rows);

  scratch_frame frame(backend.scratch());
  const token_offers offers{frame.take<float>(call.tokens() * call.experts), call.experts};
  const any_matrix probabilities{offers.probabilities.data, call.experts};
  for_each_token(backend, call.work(), write_probabilities{call, probabilities});
  const quota room =
      shared_quota(scope, frame, formula, call.tokens(), "the expert-choice gate's factor or experts");
  const auto verdict = admit_best(scope, frame, offers, call.experts, float_priority_bits, room);
  run(backend, each(offers.size(), strike_refused_offers{verdict}));
  choose_with(scope, list_takers_rule{probabilities, verdict.check}, call);
}

template <class Backend>
void differentiate_gate(Backend& backend, const gates::expert_choice& /*gate*/, const gradient_call& call) {
  differentiate_with(backend, weigh_given_ids{by_probability()}, call);
}

}  // namespace detail
}  // namespace hmoe
