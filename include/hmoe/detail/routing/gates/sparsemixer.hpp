// The rule of SparseMixer.
#pragma once

#include <cmath>
#include <cstdint>

#include <hmoe/detail/routing/gate_parts.hpp>
#include <hmoe/routing/gates/sparsemixer.hpp>

namespace hmoe::detail {

struct sparsemixer_rule {
  static constexpr std::int32_t turns = 2;
  /// Heun's third-order method evaluates at a third of the way with weight 3/4. Phi-MoE rounds the third so.
  static constexpr float third = 0.3333F;
  static constexpr float chance_of_third = 0.75F;

  float reach;  ///< Twice the jitter.

  template <class Row>
  struct turn {
    std::int32_t id;
    bool is_best;
    Row p;  ///< The softmax over the candidates.
    float p_of_id;
  };

  /// `taken` is the earlier turn's choice, if any. Turn j uses the draws from `j * experts` on.
  template <class Token, class Row>
  HMOE_DETAIL_LANES turn<Row> take_turn(Token& token, const gate_call& call, const Row& logits,
                                        std::int32_t j, std::int32_t taken) const {
    const auto key_unless_taken = [taken](auto e, auto z) {
      return where(e == taken, +excluded_key, key_of(z));
    };
    const auto left =
        token.map_at([taken](auto e, auto z) { return where(e == taken, -float_infinity, z); }, logits);
    const auto candidates = token.map(
        [most = reach, peak = peak_of(token, left)](auto z) {
          const auto size = larger(0.0F - minus_magnitude(z), decltype(z)(peak));
          return where(quotient(peak - z, size) > most, -float_infinity, z);
        },
        left);
    const std::int32_t best = token.at(token.top(token.map_at(key_unless_taken, candidates), 1), 0);
    std::int32_t id = best;
    if (call.options.training) {
      const auto noisy = token.map_at([first = j * call.experts, draws = call.draws(token.index())](
                                          auto e, auto z) { return z + draws.gumbel(e + first); },
                                      candidates);
      id = token.at(token.top(token.map_at(key_unless_taken, noisy), 1), 0);
    }
    const Row p = softmax(token, candidates);
    return {id, id == best, p, token.at(token.lookup(p, token.per_choice(id)), 0)};
  }

  template <class Token>
  HMOE_DETAIL_LANES void choose(Token& token, const gate_call& call) const {
    const auto logits = token.load_logits(call.logits);
    auto ids = token.per_choice(+no_expert);
    auto weights = token.per_choice(0.0F);
    for (std::int32_t j = 0; j < turns; ++j) {
      const auto own = take_turn(token, call, logits, j, token.at(ids, 0));
      const bool is_cut =
          !own.is_best && call.draws(token.index()).uniform(turns * call.experts + j) < chance_of_third;
      ids = with(token, ids, j, own.id);
      weights = with(token, weights, j, times(own.p_of_id, is_cut ? +third : 1.0F));
    }
    call.write(token, ids, weights);
  }

  template <class Token, class Kept>
  HMOE_DETAIL_LANES auto gradient(Token& token, const gate_call& call, const Kept& kept) const {
    const auto logits = token.load_logits(call.logits);
    auto sum = token.per_expert(0.0F);
    std::int32_t taken = no_expert;
    for (std::int32_t j = 0; j < turns; ++j) {
      const auto own = take_turn(token, call, logits, j, taken);
      taken = own.id;
      sum = token.map_at(
          [taken, of_log = times(own.p_of_id, token.at(kept.gradient, j))](auto e, auto old, auto p) {
            return fused(where(e == taken, 1.0F, 0.0F) - p, of_log, old);
          },
          sum, own.p);
    }
    return sum;
  }

  template <class Token, class Row, class T>
  HMOE_DETAIL_LANES static Row with(Token& token, const Row& row, std::int32_t position, T value) {
    return token.map_at([=](auto i, auto old) { return where(i == position, value, old); }, row);
  }
};

inline sparsemixer_rule checked_rule(const gates::sparsemixer& gate, const gate_call& call) {
  require_k(call, "SparseMixer", sparsemixer_rule::turns);
  require(gate.jitter >= 0 && std::isfinite(gate.jitter), "jitter is ", gate.jitter,
          "; it must be finite and not negative.");
  return {2 * gate.jitter};
}

template <class Backend>
void route_gate(const any_scope<Backend>& scope, const gates::sparsemixer& gate, const gate_call& call) {
  choose_with(scope, checked_rule(gate, call), call);
}

template <class Backend>
void differentiate_gate(Backend& backend, const gates::sparsemixer& gate, const gradient_call& call) {
  differentiate_with(backend, checked_rule(gate, call), call);
}

}  // namespace hmoe::detail
