// Checks the arguments that all gates, or all losses, have.
#pragma once

#include <cstdint>

#include <hmoe/detail/routing/checks.hpp>
#include <hmoe/detail/routing/entry_points.hpp>

namespace hmoe::detail {

template <class Backend>
gate_call checked_call(Backend& backend, const any_view& logits, const routing& choices,
                       const route_options& options, bool with_logits) {
  require_ieee_math();
  require_in_range("experts (the columns of logits)", logits.columns, 1, limits::experts);
  check_choices(backend, erase_ids(choices), choices.weights);
  require(logits.rows == choices.ids.rows, "logits has ", logits.rows, " rows, but routing.ids has ",
          choices.ids.rows, "; both need one per token.");
  if (with_logits) {
    check_view(backend, "logits", logits);
    check_apart("logits", logits, "routing.ids", choices.ids);
    check_apart("logits", logits, "routing.weights", choices.weights);
  }
  check_optional(backend, "mask", options.mask, logits.rows);
  check_apart("mask", as_row(options.mask), "routing.ids", choices.ids);
  if (options.step_offset != nullptr) check_scalar(backend, "step_offset", options.step_offset);
  gate_call call{any_matrix::of(logits), choices, options, static_cast<std::int32_t>(logits.columns)};
  if (options.first_token == route_options::unset) call.options.first_token = 0;
  require(call.options.first_token >= 0, "first_token is ", options.first_token,
          "; it must not be negative.");
  return call;
}

template <class Backend>
any_matrix checked_logit_gradient(Backend& backend, const any_view& logits, const any_view& gradient) {
  check_view(backend, "logits_gradient", gradient, logits.rows, logits.columns);
  if (logits.data != nullptr) check_apart("logits", logits, "logits_gradient", gradient);
  return any_matrix::of(gradient);
}

template <class Backend>
gradient_call checked_gradient_call(Backend& backend, const any_view& logits, const routing& choices,
                                    matrix_view<const float> weights_gradient,
                                    const any_view& logits_gradient, const route_options& options,
                                    bool with_logits) {
  const gate_call call = checked_call(backend, logits, choices, options, with_logits);
  check_view(backend, "weights_gradient", weights_gradient, call.tokens(), call.k());
  const any_matrix out = checked_logit_gradient(backend, logits, logits_gradient);
  check_apart("weights_gradient", weights_gradient, "logits_gradient", logits_gradient);
  check_apart("routing.ids", choices.ids, "logits_gradient", logits_gradient);
  return {call, weights_gradient, out};
}

template <class Backend>
gate_call checked_loss_call(Backend& backend, const any_view& logits, const routing& choices, float* result,
                            const route_options& options) {
  const gate_call call = checked_call(backend, logits, choices, options, /*with_logits=*/true);
  check_scalar(backend, "the loss's result", result);
  return call;
}

template <class Backend>
loss_gradient_call checked_loss_gradient_call(Backend& backend, const any_view& logits,
                                              const routing& choices, float coefficient,
                                              const any_view& logits_gradient, const route_options& options) {
  const gate_call call = checked_call(backend, logits, choices, options, /*with_logits=*/true);
  require_finite("coefficient", coefficient);
  return {call, coefficient, checked_logit_gradient(backend, logits, logits_gradient)};
}

}  // namespace hmoe::detail
