// The rule of the noisy top-k gate.
#pragma once

#include <hmoe/detail/routing/gate_parts.hpp>
#include <hmoe/routing/gates/noisy_top_k.hpp>

namespace hmoe::detail {

struct noisy_rule {
  any_matrix noise_logits;
  any_matrix noise_gradient;

  template <class Token>
  HMOE_DETAIL_LANES auto spreads(Token& token) const {
    constexpr float least_spread = 0.01F;
    const auto raw = token.load_logits(noise_logits);
    return token.map([](auto x, auto decayed) { return softplus(x, decayed) + least_spread; }, raw,
                     decays(token, raw));
  }

  template <class Token>
  HMOE_DETAIL_LANES auto noisy(Token& token, const gate_call& call) const {
    const auto logits = token.load_logits(call.logits);
    if (!call.options.training) return logits;
    const auto uniforms = token.map_at(
        [draws = call.draws(token.index())](auto e, auto /*z*/) { return draws.symmetric(e); }, logits);
    const auto depths = token.map([](auto x) { return token_draws::tail_depth(x); }, uniforms);
    return token.map([](auto z, auto spread, auto x,
                        auto depth) { return fused(spread, token_draws::normal_quantile(x, depth), z); },
                     logits, spreads(token), uniforms, depths);
  }

  /// The noise logits' gradient, from that of the noisy logits and what reaches the spreads directly.
  template <class Token, class Row>
  HMOE_DETAIL_LANES auto to_noise_logits(Token& token, const gate_call& call, const Row& of_noisy,
                                         const Row& of_spreads) const {
    return showing_nan(token, token.map_at(
                                  [draws = call.draws(token.index())](auto e, auto raw, auto g, auto direct) {
                                    return times(fused(g, draws.normal(e), direct), sigmoid(raw));
                                  },
                                  token.load_logits(noise_logits), of_noisy, of_spreads));
  }

  template <class Token>
  HMOE_DETAIL_LANES void choose(Token& token, const gate_call& call) const {
    const auto logits = noisy(token, call);
    const auto ids = largest(token, logits, call.k());
    call.write(token, ids, by_softmax_of_picks().weights(token, logits, ids));
  }

  template <class Token, class Kept>
  HMOE_DETAIL_LANES auto gradient(Token& token, const gate_call& call, const Kept& kept) const {
    const auto logits = noisy(token, call);
    const auto ids = kept.complete ? kept.ids : largest(token, logits, call.k());
    const auto of_noisy = by_softmax_of_picks().gradient(token, logits, ids, kept.gradient);
    if (noise_gradient.data != nullptr) {
      const auto zeros = token.per_expert(0.0F);
      token.store(noise_gradient,
                  call.options.training ? to_noise_logits(token, call, of_noisy, zeros) : zeros);
    }
    return of_noisy;
  }

  template <class Token>
  HMOE_DETAIL_LANES void no_gradient(Token& token) const {
    if (noise_gradient.data != nullptr) token.store(noise_gradient, token.per_expert(0.0F));
  }
};

template <class Backend>
noisy_rule checked_rule(Backend& backend, const gates::noisy_top_k& gate, const gate_call& call) {
  require_distinct_choices(call);
  if (call.options.training)
    check_view(backend, "noise_logits", gate.noise_logits, call.tokens(), call.experts);
  if (gate.noise_gradient.data != nullptr || gate.noise_gradient.rows != 0) {
    check_view(backend, "noise_gradient", gate.noise_gradient, call.tokens(), call.experts);
    if (call.options.training)
      check_apart("noise_logits", gate.noise_logits, "noise_gradient", gate.noise_gradient);
  }
  return {any_matrix::of(gate.noise_logits), any_matrix::of(gate.noise_gradient)};
}

template <class Backend>
void route_gate(const any_scope<Backend>& scope, const gates::noisy_top_k& gate, const gate_call& call) {
  choose_with(scope, checked_rule(scope.backend(), gate, call), call);
}

template <class Backend>
void differentiate_gate(Backend& backend, const gates::noisy_top_k& gate, const gradient_call& call) {
  differentiate_with(backend, checked_rule(backend, gate, call), call);
}

}  // namespace hmoe::detail
