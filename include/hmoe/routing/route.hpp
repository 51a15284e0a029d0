/// @file
/// Runs a gate, forward and backward.
#pragma once

#include <hmoe/core/routing.hpp>
#include <hmoe/detail/routing/call.hpp>
#include <hmoe/routing/options.hpp>
#include <hmoe/routing/scope.hpp>

namespace hmoe {

/// Chooses experts and weights from `[tokens, experts]` logits; k is the number of columns of `choices.ids`.
/// Padding gets `no_expert` and weight 0. A NaN logit ranks last, and makes the weights of its token's
/// choices NaN. Does not wait for a GPU, and allocates only scratch space on a thread's first use.
///
/// With a communicator as `scope`, the balanced, expert-choice and SWIPE gates are collective and look at
/// every rank's tokens. The other gates never communicate.
template <routing_scope Scope, class Gate, element T>
void route(Scope&& scope, const Gate& gate, matrix_view<T> logits, const routing& choices,
           const route_options& options = {}) {
  route_gate(
      scope, gate,
      detail::checked_call(detail::backend_in(scope), logits, choices, options, detail::reads_logits<Gate>));
}

/// Overwrites `logits_gradient`, given the `[tokens, k]` gradient of the weights that `route` wrote. The
/// choice of experts is held constant, and dropped choices pass no gradient; a real token with a NaN logit
/// gets a row of NaN. Give it the gate, logits and options that `route` had. Never collective; waits and
/// allocates as `route` does.
///
/// The ids may have been through `apply_capacity`, except those of the SWIPE and topology-aware gates. If a
/// token of theirs has lost some of its choices, the host refuses the call, and a GPU gives it a row of NaN.
template <routing_scope Scope, class Gate, element T, element G>
void route_backward(Scope&& scope, const Gate& gate, matrix_view<T> logits, const routing& choices,
                    matrix_view<const float> weights_gradient, matrix_view<G> logits_gradient,
                    const route_options& options = {}) {
  auto& backend = detail::backend_in(scope);
  const detail::gate_call call =
      detail::checked_call(backend, logits, choices, options, detail::reads_logits<Gate>);
  detail::check_view(backend, "weights_gradient", weights_gradient, call.tokens(), call.k());
  const detail::any_matrix out = detail::checked_logit_gradient(backend, logits, logits_gradient);
  detail::check_apart("weights_gradient", weights_gradient, "logits_gradient", logits_gradient);
  detail::check_apart("routing.ids", choices.ids, "logits_gradient", logits_gradient);
  differentiate_gate(backend, gate, detail::gradient_call{call, weights_gradient, out});
}

}  // namespace hmoe
