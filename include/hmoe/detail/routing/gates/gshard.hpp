// The rule of GShard's gate.
#pragma once

#include <cstdint>

#include <hmoe/detail/routing/gates/top_k.hpp>
#include <hmoe/routing/gates/gshard.hpp>

namespace hmoe::detail {

struct gshard_rule {
  template <class Token>
  HMOE_DETAIL_LANES void choose(Token& token, const gate_call& call) const {
    const auto logits = token.load_logits(call.logits);
    const auto ids = largest(token, logits, 2);
    const auto weights = by_softmax_of_picks().weights(token, logits, ids);
    const bool drops =
        call.options.training && call.draws(token.index()).uniform(0) >= 2 * token.at(weights, 1);
    const std::int32_t kept = drops ? 1 : 2;
    call.write(token, token.map_at([kept](auto j, auto id) { return where(j < kept, id, +no_expert); }, ids),
               token.map_at([kept](auto j, auto w) { return where(j < kept, w, 0.0F); }, weights));
  }
};

template <class Backend>
void route_gate(const any_scope<Backend>& scope, const gates::gshard& /*gate*/, const gate_call& call) {
  require_k(call, "GShard", 2);
  choose_with(scope, gshard_rule{}, call);
}

template <class Backend>
void differentiate_gate(Backend& backend, const gates::gshard& /*gate*/, const gradient_call& call) {
  require_k(call, "GShard", 2);
  differentiate_gate(backend, gates::top_k{.score = score_function::softmax_of_top_k}, call);
}

}  // namespace hmoe::detail
