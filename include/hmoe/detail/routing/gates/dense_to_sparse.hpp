// The rule of the dense-to-sparse gate.
#pragma once

#include <hmoe/detail/routing/gate_parts.hpp>
#include <hmoe/routing/gates/dense_to_sparse.hpp>

namespace hmoe::detail {

struct dense_to_sparse_rule {
  float sharpness;
  float threshold;

  template <class Token>
  HMOE_DETAIL_LANES auto tempered(Token& token, const gate_call& call) const {
    const auto logits = token.load_logits(call.logits);
    if (!call.options.training) return scaled(token, logits, sharpness);
    // `token_draws::gumbel`, in passes short enough for a CPU to overlap.
    const auto uniforms = token.map_at(
        [draws = call.draws(token.index())](auto e, auto /*z*/) { return draws.uniform(e); }, logits);
    return token.map(
        [factor = sharpness](auto z, auto exponential) { return times(z + minus_log(exponential), factor); },
        logits, token.map([](auto u) { return minus_log(u); }, uniforms));
  }

  template <class Token>
  HMOE_DETAIL_LANES void choose(Token& token, const gate_call& call) const {
    const auto logits = tempered(token, call);
    const auto ids = largest(token, logits, call.k());
    const auto weights = by_probability().weights(token, logits, ids);
    write_above(token, call, ids, weights, threshold, token.saw_nan() ? 1 : 0);
  }

  template <class Token, class Kept>
  HMOE_DETAIL_LANES auto gradient(Token& token, const gate_call& call, const Kept& kept) const {
    return by_probability().gradient(token, tempered(token, call), kept.ids,
                                     scaled(token, kept.gradient, sharpness));
  }
};

inline dense_to_sparse_rule checked_rule(const gates::dense_to_sparse& gate, const gate_call& call) {
  require_distinct_choices(call);
  require(gate.temperature > 0 && std::isnormal(gate.temperature), "temperature is ", gate.temperature,
          "; it must be finite and above 0.");
  require_between("threshold", gate.threshold, 0, 1);
  return {1 / gate.temperature, gate.threshold};
}

template <class Backend>
void route_gate(const any_scope<Backend>& scope, const gates::dense_to_sparse& gate, const gate_call& call) {
  choose_with(scope, checked_rule(gate, call), call);
}

template <class Backend>
void differentiate_gate(Backend& backend, const gates::dense_to_sparse& gate, const gradient_call& call) {
  differentiate_with(backend, checked_rule(gate, call), call);
}

}  // namespace hmoe::detail
