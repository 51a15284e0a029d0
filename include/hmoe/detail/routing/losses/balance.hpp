// The rule of the balance loss.
#pragma once

#include <cstdint>

#include <hmoe/detail/routing/tally.hpp>
#include <hmoe/routing/losses.hpp>

namespace hmoe::detail {

/// Tallies each expert's probability, and then its picks.
struct balance_rule {
  losses::balance loss;
  const float* slopes = nullptr;

  std::int64_t fingerprint(const gate_call& call) const {
    return fingerprint_of(loss.formula, loss.score == score_function::sigmoid, picks(call));
  }
  HMOE_HOST_DEVICE std::int32_t picks(const gate_call& call) const {
    return loss.formula == balance_formula::first_choice ? 1 : call.k();
  }

  template <class Token, class Row>
  HMOE_DETAIL_LANES auto probabilities(Token& token, const Row& logits) const {
    return normalized(token, loss.score == score_function::sigmoid ? sigmoid_numerators(token, logits)
                                                                   : softmax_numerators(token, logits));
  }

  template <class Token>
  HMOE_DETAIL_LANES void tally(Token& token, const gate_call& call) const {
    const auto logits = token.load_logits(call.logits);
    tally_shares(token, 0, probabilities(token, logits));
    const auto ids = largest(token, logits, picks(call));
    for (std::int32_t j = 0; j < ids.size; ++j) token.tally_one(call.experts + token.at(ids, j), 1);
  }

  template <class Token>
  HMOE_DETAIL_LANES auto loss_gradient(Token& token, const gate_call& call) const {
    const auto logits = token.load_logits(call.logits);
    const auto of_logs = through_softmax(token, probabilities(token, logits), token.load_experts(slopes));
    return loss.score == score_function::sigmoid ? through_log_sigmoid(token, logits, of_logs) : of_logs;
  }
};

/// The loss is linear in the probabilities, with these slopes.
struct balance_slopes {
  loss_totals totals;
  std::int32_t experts;
  double factor;

  HMOE_HOST_DEVICE double operator()(std::int64_t e) const {
    return static_cast<double>(totals.counters[experts + e]) * scale();
  }
  HMOE_HOST_DEVICE double scale() const { return factor / (totals.tokens() * totals.tokens()); }
};

struct write_balance_loss {
  balance_slopes slopes;
  float* loss;

  HMOE_HOST_DEVICE void operator()(std::int64_t /*only*/) const {
    const std::int64_t* const counters = slopes.totals.counters;
    double sum = 0;
    for (std::int32_t e = 0; e < slopes.experts; ++e) {
      sum = multiply_add(share_total(counters[e]), static_cast<double>(counters[slopes.experts + e]), sum);
    }
    *loss = slopes.totals.result(sum * slopes.scale());
  }
};

struct write_balance_slopes {
  balance_slopes slopes;
  float* values;
  HMOE_HOST_DEVICE void operator()(std::int64_t e) const {
    values[e] = slopes.totals.check.failed() ? +float_nan : static_cast<float>(slopes(e));
  }
};

template <class Backend>
balance_slopes tally_balance(const any_scope<Backend>& scope, scratch_frame& frame,
                             const losses::balance& loss, const gate_call& call) {
  require_enumerator("formula", loss.formula, balance_formula::first_choice);
  require_enumerator("score", loss.score, score_function::softmax_of_top_k);
  if (loss.formula != balance_formula::first_choice) require_distinct_choices(call);
  const double choices = loss.formula == balance_formula::all_choices ? call.k() : 1;
  return {tally_with(scope, frame, balance_rule{loss}, call, 2 * std::int64_t{call.experts}), call.experts,
          call.experts / choices};
}

template <class Backend>
void evaluate_loss(const any_scope<Backend>& scope, const losses::balance& loss, const gate_call& call,
                   float* result) {
  scratch_frame frame(scope.backend().scratch());
  run(scope.backend(), each(1, write_balance_loss{tally_balance(scope, frame, loss, call), result}));
}

template <class Backend>
void differentiate_loss(const any_scope<Backend>& scope, const losses::balance& loss,
                        const loss_gradient_call& call) {
  scratch_frame frame(scope.backend().scratch());
  float* const slopes = frame.take<float>(call.experts).data;
  run(scope.backend(),
      each(call.experts, write_balance_slopes{tally_balance(scope, frame, loss, call), slopes}));
  add_gradient_with(scope, balance_rule{loss, slopes}, call);
}

}  // namespace hmoe::detail
