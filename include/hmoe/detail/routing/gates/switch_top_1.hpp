// The rule of the Switch Transformer's gate.
#pragma once

#include <cmath>

#include <hmoe/detail/routing/gate_parts.hpp>
#include <hmoe/routing/gates/switch_top_1.hpp>

namespace hmoe::detail {

struct switch_rule {
  float jitter;

  template <class Token>
  HMOE_DETAIL_LANES auto jittered(Token& token, const gate_call& call) const {
    const auto logits = token.load_logits(call.logits);
    if (!call.options.training || jitter == 0) return logits;
    return token.map_at([reach = jitter, draws = call.draws(token.index())](
                            auto e, auto z) { return fused(draws.symmetric(e), reach, z); },
                        logits);
  }

  template <class Token>
  HMOE_DETAIL_LANES void choose(Token& token, const gate_call& call) const {
    const auto logits = jittered(token, call);
    const auto ids = largest(token, logits, 1);
    call.write(token, ids, by_probability().weights(token, logits, ids));
  }

  template <class Token, class Kept>
  HMOE_DETAIL_LANES auto gradient(Token& token, const gate_call& call, const Kept& kept) const {
    return by_probability().gradient(token, jittered(token, call), kept.ids, kept.gradient);
  }
};

inline switch_rule checked_rule(const gates::switch_top_1& gate, const gate_call& call) {
  require_k(call, "Switch", 1);
  require(gate.jitter >= 0 && std::isfinite(gate.jitter), "jitter is ", gate.jitter,
          "; it must be finite and not negative.");
  return {gate.jitter};
}

template <class Backend>
void route_gate(const any_scope<Backend>& scope, const gates::switch_top_1& gate, const gate_call& call) {
  choose_with(scope, checked_rule(gate, call), call);
}

template <class Backend>
void differentiate_gate(Backend& backend, const gates::switch_top_1& gate, const gradient_call& call) {
  differentiate_with(backend, checked_rule(gate, call), call);
}

}  // namespace hmoe::detail
