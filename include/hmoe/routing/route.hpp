/// @file
/// Runs a gate, forward and backward.
#pragma once

#include <type_traits>

#include <hmoe/core/element.hpp>
#include <hmoe/core/routing.hpp>
#include <hmoe/detail/routing/entry_points.hpp>
#include <hmoe/detail/routing/gates/custom.hpp>
#include <hmoe/routing/custom_gate.hpp>
#include <hmoe/routing/options.hpp>
#include <hmoe/routing/scope.hpp>

namespace hmoe {

/// Chooses experts and weights from `[tokens, experts]` logits; k is the number of columns of `choices.ids`.
/// `gate` is one of `hmoe::gates`, or a `custom_gate`. Padding gets `no_expert` and weight 0. A NaN logit
/// ranks last, and makes the weights of its token's choices NaN. Does not wait for a GPU, and allocates only
/// scratch space on a thread's first use. Throws `errc::invalid_argument` for a bad view or option.
///
/// With a communicator as `scope`, the balanced, expert-choice and SWIPE gates are collective and look at
/// every rank's tokens. The other gates never communicate.
template <routing_scope Scope, class Gate, element T>
void route(Scope&& scope, const Gate& gate, matrix_view<T> logits, const routing& choices,
           const route_options& options = {}) {
  const auto checked_route = [&] {
    detail::require_ieee_math();
    const auto ranks = detail::erase_scope(scope);
    detail::check_first_token(ranks.size(), custom_gate<Gate> || detail::may_draw(gate), options);
    const detail::gate_call call =
        detail::checked_call(ranks.backend(), logits, choices, options, detail::reads_logits<Gate>);
    if constexpr (custom_gate<Gate>) {
      detail::route_custom_gate<gate_token>(ranks.backend(), gate, call);
    } else {
      detail::route_gate(ranks, gate, call);
    }
  };
  if constexpr (detail::is_collective_gate<Gate>)
    detail::counting_refusal(scope, checked_route);
  else
    checked_route();
}

/// Overwrites `logits_gradient`, given the `[tokens, k]` gradient of the weights that `route` wrote. The
/// choice of experts is held constant, and dropped choices pass no gradient; a real token with a NaN logit
/// gets a row of NaN. Give it the gate, logits and options that `route` had. Never collective; waits,
/// allocates and throws as `route` does.
///
/// The ids may have been through `apply_capacity`, except those of the SWIPE and topology-aware gates. If a
/// token of theirs has lost some of its choices, the host refuses the call, and a GPU gives it a row of NaN.
template <routing_scope Scope, class Gate, element T, element G>
void route_backward(Scope&& scope, const Gate& gate, matrix_view<T> logits, const routing& choices,
                    matrix_view<const float> weights_gradient, matrix_view<G> logits_gradient,
                    const route_options& options = {}) {
  static_assert(!std::is_const_v<G>, "logits_gradient is written");
  detail::require_ieee_math();
  detail::check_first_token(detail::erase_scope(scope).size(), custom_gate<Gate> || detail::may_draw(gate),
                            options);
  auto& backend = detail::backend_in(scope);
  const detail::gradient_call call = detail::checked_gradient_call(
      backend, logits, choices, weights_gradient, logits_gradient, options, detail::reads_logits<Gate>);
  if constexpr (custom_gate<Gate>) {
    detail::differentiate_custom_gate<gradient_token>(backend, gate, call);
  } else {
    detail::differentiate_gate(backend, gate, call);
  }
}

}  // namespace hmoe
