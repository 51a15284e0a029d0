/// @file
/// Limits each expert's choices, on one rank or over all of them.
#pragma once

#include <cstdint>
#include <type_traits>

#include <hmoe/core/routing.hpp>
#include <hmoe/detail/routing/entry_points.hpp>
#include <hmoe/routing/capacity_options.hpp>
#include <hmoe/routing/scope.hpp>

#ifndef HMOE_COMPILED
#include <hmoe/detail/routing/expert_capacity.hpp>
#endif

namespace hmoe {

/// The most choices that an expert keeps of `tokens` tokens with `k` choices each. It needs no executor.
/// Throws `errc::invalid_argument` for a bad option or size.
inline std::int64_t expert_capacity(const capacity_options& options, std::int64_t tokens, std::int64_t k) {
  detail::require_ieee_math();
  return detail::checked_capacity(options, tokens, k);
}

/// Drops the choices past each expert's capacity, in place: they become `no_expert` with weight 0. Ids out of
/// range are left for the plan to report. Does not wait for a GPU, and allocates only scratch space on first
/// use. Throws `errc::invalid_argument` for a bad view or option.
///
/// With a communicator it is collective: the ranks keep exactly what one rank holding all their tokens would,
/// and `counts` are sums over the ranks. Ranks that give different options all throw `errc::disagreement` on
/// the host, and get NaN weights on a GPU.
template <routing_scope Scope, class Id>
void apply_capacity(Scope&& scope, const capacity_options& options, const basic_routing<Id>& choices,
                    const capacity_counts& counts = {}) {
  static_assert(!std::is_const_v<Id>, "dropping writes to the routing");
  detail::counting_refusal(scope, [&] {
    detail::require_ieee_math();
    detail::drop_past_capacity(detail::erase_scope(scope), options, detail::erase_ids(choices),
                               choices.weights, counts);
  });
}

/// Turns the gradient of the weights that `apply_capacity` left in `choices` into that of the weights it was
/// given, in place. `weights_before` is a copy of those; it is read only with `renormalize_after_drop`, and
/// may otherwise be empty. Both are `[tokens, k]`. Never collective; does not wait for a GPU or allocate.
/// Throws `errc::invalid_argument` for a bad view or option.
template <routing_scope Scope, class Id>
void capacity_backward(Scope&& scope, const capacity_options& options, const basic_routing<Id>& choices,
                       matrix_view<const float> weights_before, matrix_view<float> weights_gradient) {
  detail::require_ieee_math();
  detail::differentiate_capacity(detail::backend_in(scope), options, detail::erase_ids(choices),
                                 weights_before, weights_gradient);
}

}  // namespace hmoe
