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
    return fingerprint_of(loss.formula, is_elementwise(loss.score) ? loss.score : score_function::softmax,
                          picks(call), is_given(loss.routed_ids), loss.earlier_counts.size);
  }
  HMOE_HOST_DEVICE std::int32_t picks(const gate_call& call) const {
    return loss.formula == balance_formula::first_choice ? 1 : call.k();
  }

  template <class Token, class Row>
  HMOE_DETAIL_LANES auto probabilities(Token& token, const Row& logits) const {
    return normalized(token, is_elementwise(loss.score) ? elementwise_numerators(token, loss.score, logits)
                                                        : softmax_numerators(token, logits));
  }

  template <class Token>
  HMOE_DETAIL_LANES void tally(Token& token, const gate_call& call) const {
    const auto logits = token.load_logits(call.logits);
    tally_shares(token, 0, probabilities(token, logits));
    const auto ids = is_given(loss.routed_ids) ? token.load_choices(loss.routed_ids.row(token.index()))
                                               : largest(token, logits, picks(call));
    for (std::int32_t j = 0; j < picks(call); ++j) {
      const std::int32_t id = token.at(ids, j);
      if (id >= 0 && id < call.experts) token.tally_one(call.experts + id, 1);
    }
  }

  template <class Token>
  HMOE_DETAIL_LANES auto loss_gradient(Token& token, const gate_call& call) const {
    const auto logits = token.load_logits(call.logits);
    const auto of_logs = through_softmax(token, probabilities(token, logits), token.load_experts(slopes));
    return is_elementwise(loss.score) ? through_log_score(token, loss.score, logits, of_logs) : of_logs;
  }
};

/// The loss is linear in the probabilities, with these slopes.
struct balance_slopes {
  loss_totals totals;
  std::int32_t experts;
  double factor;
  const std::int64_t* earlier;  ///< Null for a first micro-batch.

  /// An expert's picks in all the micro-batches so far; for `i` of `experts`, their real tokens.
  HMOE_HOST_DEVICE std::int64_t running(std::int64_t i) const {
    return (i < experts ? totals.counters[experts + i] : *totals.real_tokens) +
           (earlier == nullptr ? 0 : earlier[i]);
  }
  /// A micro-batch whose exchange failed leaves counts of -1, so that the later ones fail too.
  HMOE_HOST_DEVICE bool failed() const {
    return totals.check.failed() || (earlier != nullptr && earlier[experts] < 0);
  }

  HMOE_HOST_DEVICE double operator()(std::int64_t e) const {
    return static_cast<double>(running(e)) * scale();
  }
  HMOE_HOST_DEVICE double scale() const {
    return factor / (totals.tokens() * static_cast<double>(larger<std::int64_t>(running(experts), 1)));
  }
};

struct write_running_counts {
  balance_slopes slopes;
  std::int64_t* counts;
  HMOE_HOST_DEVICE void operator()(std::int64_t i) const {
    counts[i] = slopes.failed() ? -1 : slopes.running(i);
  }
};

struct write_balance_loss {
  balance_slopes slopes;
  float* loss;

  HMOE_HOST_DEVICE void operator()(std::int64_t /*only*/) const {
    const std::int64_t* const counters = slopes.totals.counters;
    double sum = 0;
    for (std::int32_t e = 0; e < slopes.experts; ++e) {
      sum = multiply_add(share_total(counters[e]), static_cast<double>(slopes.running(e)), sum);
    }
    *loss = slopes.failed() ? +float_nan : slopes.totals.result(sum * slopes.scale());
  }
};

struct write_balance_slopes {
  balance_slopes slopes;
  float* values;
  HMOE_HOST_DEVICE void operator()(std::int64_t e) const {
    values[e] = slopes.failed() ? +float_nan : static_cast<float>(slopes(e));
  }
};

template <class Backend>
balance_slopes tally_balance(const any_scope<Backend>& scope, scratch_frame& frame,
                             const losses::balance& loss, const gate_call& call) {
  require_enumerator("formula", loss.formula, balance_formula::first_choice);
  require_enumerator("score", loss.score, score_function::sqrt_softplus);
  if (is_given(loss.routed_ids)) {
    check_view(scope.backend(), "routed_ids", loss.routed_ids, call.tokens(), call.k());
  } else if (loss.formula != balance_formula::first_choice) {
    require_distinct_choices(call);
  }
  check_optional(scope.backend(), "earlier_counts", loss.earlier_counts, call.experts + 1);
  check_optional(scope.backend(), "running_counts", loss.running_counts, call.experts + 1);
  check_apart("earlier_counts", as_row(loss.earlier_counts), "running_counts", as_row(loss.running_counts));
  const double choices = loss.formula == balance_formula::all_choices ? call.k() : 1;
  return {tally_with(scope, frame, balance_rule{loss}, call, 2 * std::int64_t{call.experts}), call.experts,
          call.experts / choices, loss.earlier_counts.data};
}

template <class Backend>
void evaluate_loss(const any_scope<Backend>& scope, const losses::balance& loss, const gate_call& call,
                   float* result) {
  scratch_frame frame(scope.backend().scratch());
  const balance_slopes slopes = tally_balance(scope, frame, loss, call);
  run(scope.backend(), each(1, write_balance_loss{slopes, result}),
      each(loss.running_counts.size, write_running_counts{slopes, loss.running_counts.data}));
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
