/// @file
/// Whose tokens a routing call looks at.
#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

#include <hmoe/core/executor.hpp>
#include <hmoe/core/view.hpp>

namespace hmoe {

/// An executor, for one rank's tokens, or a communicator, for those of all its ranks in rank order.
///
/// Any type with these five members of `communicator` may stand in for one. The topology-aware gate also
/// calls `topology()`, unless it is given `on_node`.
template <class S>
concept routing_scope =
    executor<std::remove_cvref_t<S>> || requires(S& ranks, vector_view<std::int32_t> data) {
      backend_of(ranks.executor());
      { ranks.rank() } -> std::convertible_to<int>;
      { ranks.size() } -> std::convertible_to<int>;
      ranks.all_gather(data, data);
      ranks.all_to_all(data, data);
    };

}  // namespace hmoe
