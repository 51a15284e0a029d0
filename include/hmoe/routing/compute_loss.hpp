/// @file
/// Runs a loss, forward and backward.
#pragma once

#include <type_traits>

#include <hmoe/core/element.hpp>
#include <hmoe/core/routing.hpp>
#include <hmoe/detail/routing/entry_points.hpp>
#include <hmoe/routing/losses.hpp>
#include <hmoe/routing/options.hpp>
#include <hmoe/routing/scope.hpp>

namespace hmoe {

/// Writes one of `hmoe::losses`, with no coefficient, to `*result` in the executor's memory. `logits` is
/// `[tokens, experts]`. `choices` gives k and the live tokens; its ids and weights are not read. A NaN logit
/// of a real token makes the loss NaN. Does not wait for a GPU, and allocates only scratch space on first
/// use. Throws `errc::invalid_argument` for a bad view or option.
///
/// With a communicator it is collective, and every rank gets the bits that one rank holding all the tokens
/// would. Ranks that give different options all throw `errc::disagreement` on the host, and get NaN on a GPU.
template <routing_scope Scope, class Loss, element T>
void compute_loss(Scope&& scope, const Loss& loss, matrix_view<T> logits, const routing& choices,
                  float* result, const route_options& options = {}) {
  detail::counting_refusal(scope, [&] {
    detail::require_ieee_math();
    const auto ranks = detail::erase_scope(scope);
    detail::check_first_token(ranks.size(), detail::may_draw(loss), options);
    detail::evaluate_loss(
        ranks, loss, detail::checked_loss_call(ranks.backend(), logits, choices, result, options), result);
  });
}

/// Adds the gradient of `coefficient` times the loss to `logits_gradient`, which is shaped like the logits,
/// with counts and choices held constant. It needs no earlier `compute_loss`, and is collective, waits,
/// allocates and throws as that does.
template <routing_scope Scope, class Loss, element T, element G>
void loss_backward(Scope&& scope, const Loss& loss, matrix_view<T> logits, const routing& choices,
                   float coefficient, matrix_view<G> logits_gradient, const route_options& options = {}) {
  static_assert(!std::is_const_v<G>, "logits_gradient is written");
  detail::counting_refusal(scope, [&] {
    detail::require_ieee_math();
    const auto ranks = detail::erase_scope(scope);
    detail::check_first_token(ranks.size(), detail::may_draw(loss), options);
    detail::differentiate_loss(ranks, loss,
                               detail::checked_loss_gradient_call(ranks.backend(), logits, choices,
                                                                  coefficient, logits_gradient, options));
  });
}

}  // namespace hmoe
