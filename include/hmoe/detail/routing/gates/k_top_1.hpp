// The rule of the k-top-1 gate.
#pragma once

#include <cstdint>

#include <hmoe/detail/routing/gate_parts.hpp>
#include <hmoe/routing/gates/k_top_1.hpp>

namespace hmoe::detail {

struct k_top_1_rule {
  std::int32_t width;

  template <class Token>
  HMOE_DETAIL_LANES void choose(Token& token, const gate_call& call) const {
    const auto logits = token.load_logits(call.logits);
    const auto keys = keys_of(token, logits);
    const auto peaks = token.group_best(keys, width).first;
    // Negated, the lowest id that reaches its run's peak is the largest.
    const auto reaching =
        token.map_at([](auto e, auto key, auto peak) { return where(key == peak, 0 - e, +excluded_key); },
                     keys, token.spread(peaks, width));
    const auto ids =
        token.map([](auto negated) { return 0 - negated; }, token.group_best(reaching, width).first);
    const auto mass = numerators(token, logits, peaks);
    call.write(token, ids, shares(token, token.lookup(mass, ids), token.group_sum(mass, width)));
  }

  template <class Token, class Kept>
  HMOE_DETAIL_LANES auto gradient(Token& token, const gate_call& call, const Kept& kept) const {
    const auto logits = token.load_logits(call.logits);
    const auto mass = numerators(token, logits, token.group_best(keys_of(token, logits), width).first);
    const auto p = shares(token, mass, token.spread(token.group_sum(mass, width), width));
    const auto direct =
        token.map([](auto a, auto b) { return times(a, b); }, p, token.scatter(kept.ids, kept.gradient));
    return token.map([](auto d, auto share, auto total) { return fused(0.0F - share, total, d); }, direct, p,
                     token.spread(token.group_sum(direct, width), width));
  }

  template <class Token, class Row, class Peaks>
  HMOE_DETAIL_LANES auto numerators(Token& token, const Row& logits, const Peaks& peaks) const {
    const auto finite = token.map(
        [](auto key) { return where(value_of(key) > +float_lowest, value_of(key), +float_lowest); }, peaks);
    return token.map([](auto z, auto peak) { return exp_below(z, peak); }, logits,
                     token.spread(finite, width));
  }

  /// A run's total is at least 1, or else 0 with all its parts.
  template <class Token, class Row>
  HMOE_DETAIL_LANES static auto shares(Token& token, const Row& parts, const Row& totals) {
    return token.map([](auto part, auto total) { return quotient(part, larger(total, 1.0F)); }, parts,
                     totals);
  }
};

inline k_top_1_rule checked_rule(const gates::k_top_1& /*gate*/, const gate_call& call) {
  return {checked_group_width(call, "k (the columns of routing.ids)", call.k())};
}

template <class Backend>
void route_gate(const any_scope<Backend>& scope, const gates::k_top_1& gate, const gate_call& call) {
  choose_with(scope, checked_rule(gate, call), call);
}

template <class Backend>
void differentiate_gate(Backend& backend, const gates::k_top_1& gate, const gradient_call& call) {
  differentiate_with(backend, checked_rule(gate, call), call);
}

}  // namespace hmoe::detail
