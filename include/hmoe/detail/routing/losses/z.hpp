// The rule of the z loss.
#pragma once

#include <cstdint>

#include <hmoe/detail/routing/tally.hpp>
#include <hmoe/routing/losses.hpp>

namespace hmoe::detail {

struct z_rule {
  loss_totals totals{};

  static std::int64_t fingerprint(const gate_call& call) { return fingerprint_of(call.experts); }

  /// 0 for a token with no mass, all of whose logits are minus infinity.
  template <class Token, class Row>
  HMOE_DETAIL_LANES static float log_sum_exp(Token& token, const Row& logits) {
    const float peak = peak_of(token, logits);
    const float total = token.sum([peak](auto z) { return exp_below(z, peak); }, logits);
    return total == 0.0F ? 0.0F : peak - minus_log(total);
  }

  template <class Token>
  HMOE_DETAIL_LANES void tally(Token& token, const gate_call& call) const {
    const float value = log_sum_exp(token, token.load_logits(call.logits));
    tally_exactly(token, 0, times(value, value));
  }

  template <class Token>
  HMOE_DETAIL_LANES auto loss_gradient(Token& token, const gate_call& call) const {
    if (totals.check.failed()) return token.per_expert(+float_nan);
    const auto logits = token.load_logits(call.logits);
    return scaled(token, softmax(token, logits),
                  times(log_sum_exp(token, logits), quotient(2.0F, static_cast<float>(totals.tokens()))));
  }
};

/// Counts the real tokens, and reads no logit.
struct no_tally {
  static std::int64_t fingerprint(const gate_call& call) { return fingerprint_of(call.experts); }
  template <class Token>
  HMOE_DETAIL_LANES void tally(Token& /*token*/, const gate_call& /*call*/) const {}
};

template <class Backend>
void evaluate_loss(const any_scope<Backend>& scope, const losses::z& /*loss*/, const gate_call& call,
                   float* result) {
  scratch_frame frame(scope.backend().scratch());
  run(scope.backend(),
      each(1, write_exact_total{tally_with(scope, frame, z_rule{}, call, exact_sum_counters), true, result}));
}

template <class Backend>
void differentiate_loss(const any_scope<Backend>& scope, const losses::z& /*loss*/,
                        const loss_gradient_call& call) {
  scratch_frame frame(scope.backend().scratch());
  add_gradient_with(scope, z_rule{tally_with(scope, frame, no_tally{}, call, 0)}, call);
}

}  // namespace hmoe::detail
