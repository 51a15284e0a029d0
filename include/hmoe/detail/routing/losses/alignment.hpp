// The rule of the SAM gate's alignment loss.
#pragma once

#include <cstdint>

#include <hmoe/detail/routing/gates/sam.hpp>
#include <hmoe/detail/routing/tally.hpp>
#include <hmoe/routing/losses.hpp>

namespace hmoe::detail {

struct alignment_rule {
  sam_rule gate;

  std::int64_t fingerprint(const gate_call& call) const {
    return fingerprint_of(call.experts, gate.width, call.k());
  }

  /// Gives `use` the probabilities, how far each outsider's is above the k-th choice's, and that choice.
  template <class Token, class Use>
  HMOE_DETAIL_LANES auto with_excess(Token& token, const gate_call& call, const Use& use) const {
    const auto logits = token.load_logits(call.logits);
    const auto mass = softmax_numerators(token, logits);
    const auto p = normalized(token, mass);
    const std::int32_t first = gate.best_group(token, mass);
    const auto ids = gate.picks(token, call, logits, first);
    const auto excess = [first, last = first + gate.width,
                         cutoff = token.at(token.lookup(p, ids), call.k() - 1)](auto e, auto share) {
      const auto above = larger(share - cutoff, 0.0F);
      return where(e < first, above, where(e < last, 0.0F, above));
    };
    return use(p, token.map_at(excess, p), token.at(ids, call.k() - 1));
  }

  template <class Token>
  HMOE_DETAIL_LANES void tally(Token& token, const gate_call& call) const {
    with_excess(token, call, [&](const auto& /*p*/, const auto& excess, std::int32_t /*last*/) {
      tally_exactly(token, 0, token.sum(unchanged{}, excess));
    });
  }

  template <class Token>
  HMOE_DETAIL_LANES auto loss_gradient(Token& token, const gate_call& call) const {
    return with_excess(token, call, [&](const auto& p, const auto& excess, std::int32_t last) {
      const auto active = token.map([](auto above) { return where(above > 0.0F, 1.0F, 0.0F); }, excess);
      const auto slope = [last, count = token.sum(unchanged{}, active)](auto e, auto one) {
        return where(e == last, -count, one);
      };
      return through_softmax(token, p, token.map_at(slope, active));
    });
  }
};

template <class Backend>
void evaluate_loss(const any_scope<Backend>& scope, const losses::alignment& loss, const gate_call& call,
                   float* result) {
  scratch_frame frame(scope.backend().scratch());
  const loss_totals totals = tally_with(scope, frame, alignment_rule{checked_rule(loss.gate, call)}, call,
                                        exact_sum_counters, loss.gate.groups);
  run(scope.backend(), each(1, write_exact_total{totals, false, result}));
}

template <class Backend>
void differentiate_loss(const any_scope<Backend>& scope, const losses::alignment& loss,
                        const loss_gradient_call& call) {
  add_gradient_with(scope, alignment_rule{checked_rule(loss.gate, call)}, call, loss.gate.groups);
}

}  // namespace hmoe::detail
