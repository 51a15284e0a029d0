/// @file
/// The auxiliary losses that suit any gate, and how to compute any loss.
#pragma once

#include <cstdint>

#include <hmoe/detail/routing/tally.hpp>

namespace hmoe {

/// With `P[e]` the mean probability of expert e, `n[e]` the tokens that have it among their k largest logits,
/// and `n1[e]` those whose largest it is:
enum class balance_formula : std::uint8_t {
  all_choices,          ///< `experts * sum(P * n) / (tokens * k)`, as in Megatron-LM.
  all_choices_times_k,  ///< `experts * sum(P * n) / tokens`, as in transformers.
  first_choice,         ///< `experts * sum(P * n1) / tokens`, as in Switch and GShard.
};

namespace losses {

/// Rewards an even load. It ignores bias, groups and capacity.
struct balance {
  balance_formula formula = balance_formula::all_choices;
  /// Probabilities are the sigmoids over their sum for `sigmoid`, and otherwise the softmax over all logits.
  score_function score = score_function::softmax;
};

/// The mean over tokens of `logsumexp(logits)^2`, which keeps logits small.
struct z {};

}  // namespace losses

namespace detail {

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

template <class Scope>
balance_slopes tally_balance(Scope& scope, scratch_frame& frame, const losses::balance& loss,
                             const gate_call& call) {
  require_enumerator("formula", loss.formula, balance_formula::first_choice);
  require_enumerator("score", loss.score, score_function::softmax_of_top_k);
  if (loss.formula != balance_formula::first_choice) require_distinct_choices(call);
  const double choices = loss.formula == balance_formula::all_choices ? call.k() : 1;
  return {tally_with(scope, frame, balance_rule{loss}, call, 2 * std::int64_t{call.experts}), call.experts,
          call.experts / choices};
}

template <class Scope>
void evaluate_loss(Scope& scope, const losses::balance& loss, const gate_call& call, float* result) {
  scratch_frame frame(backend_in(scope).scratch());
  run(backend_in(scope), each(1, write_balance_loss{tally_balance(scope, frame, loss, call), result}));
}

template <class Scope>
void differentiate_loss(Scope& scope, const losses::balance& loss, const loss_gradient_call& call) {
  scratch_frame frame(backend_in(scope).scratch());
  float* const slopes = frame.take<float>(call.experts).data;
  run(backend_in(scope),
      each(call.experts, write_balance_slopes{tally_balance(scope, frame, loss, call), slopes}));
  add_gradient_with(scope, balance_rule{loss, slopes}, call);
}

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

template <class Scope>
void evaluate_loss(Scope& scope, const losses::z& /*loss*/, const gate_call& call, float* result) {
  scratch_frame frame(backend_in(scope).scratch());
  run(backend_in(scope),
      each(1, write_exact_total{tally_with(scope, frame, z_rule{}, call, exact_sum_counters), true, result}));
}

template <class Scope>
void differentiate_loss(Scope& scope, const losses::z& /*loss*/, const loss_gradient_call& call) {
  scratch_frame frame(backend_in(scope).scratch());
  add_gradient_with(scope, z_rule{tally_with(scope, frame, no_tally{}, call, 0)}, call);
}

}  // namespace detail

/// Writes one of `hmoe::losses`, with no coefficient, to `*result` in the executor's memory. `choices` gives
/// k and the live tokens; its ids and weights are not read. A NaN logit of a real token makes the loss NaN.
/// Does not wait for a GPU, and allocates only scratch space on first use.
///
/// With a communicator it is collective, and every rank gets the bits that one rank holding all the tokens
/// would. Ranks that give different options all throw on the host, and get NaN on a GPU.
template <routing_scope Scope, class Loss, element T>
void compute_loss(Scope&& scope, const Loss& loss, matrix_view<T> logits, const routing& choices,
                  float* result, const route_options& options = {}) {
  auto& backend = detail::backend_in(scope);
  const detail::gate_call call = detail::checked_call(backend, logits, choices, options);
  detail::check_scalar(backend, "the loss's result", result);
  evaluate_loss(scope, loss, call, result);
}

/// Adds the gradient of `coefficient` times the loss to `logits_gradient`, with counts and choices held
/// constant. It needs no earlier `compute_loss`, and is collective, waits and allocates as that does.
template <routing_scope Scope, class Loss, element T, element G>
void loss_backward(Scope&& scope, const Loss& loss, matrix_view<T> logits, const routing& choices,
                   float coefficient, matrix_view<G> logits_gradient, const route_options& options = {}) {
  auto& backend = detail::backend_in(scope);
  const detail::gate_call call = detail::checked_call(backend, logits, choices, options);
  detail::require_finite("coefficient", coefficient);
  differentiate_loss(
      scope, loss,
      detail::loss_gradient_call{call, coefficient,
                                 detail::checked_logit_gradient(backend, logits, logits_gradient)});
}

}  // namespace hmoe
