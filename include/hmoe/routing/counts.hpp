/// @file
/// How many choices each expert has, and what follows from that.
#pragma once

#include <cstdint>
#include <type_traits>

#include <hmoe/core/routing.hpp>
#include <hmoe/detail/routing/entry_points.hpp>
#include <hmoe/routing/scope.hpp>

namespace hmoe {

/// Writes each expert's number of choices to `counts`, whose size is the number of experts. Ids out of range
/// are not counted. With a communicator it is collective, sums over the ranks, and allocates scratch space on
/// first use. Does not wait for a GPU. Throws `errc::invalid_argument` for a bad view.
template <routing_scope Scope, class Id>
void count_experts(Scope&& scope, const basic_routing<Id>& choices, vector_view<std::int32_t> counts) {
  detail::counting_refusal(
      scope, [&] { detail::count_choices(detail::erase_scope(scope), detail::erase_ids(choices), counts); });
}

/// FastMoE's exchange of counts. `local_expert_count` is this rank's `count_experts`; `global_expert_count`,
/// `[ranks, this rank's slots]`, becomes the rows that each rank sends to each slot. `table` is the
/// dispatcher's placement; null means `placement::even`. Collective; does not wait for a GPU, and allocates
/// only scratch space on first use. Throws `errc::invalid_argument` for a bad view, or for a table with
/// replicas, whose rows only a plan can count.
template <routing_scope Communicator>
  requires(!executor<std::remove_cvref_t<Communicator>>)
void exchange_expert_counts(Communicator&& ranks, vector_view<const std::int32_t> local_expert_count,
                            matrix_view<std::int32_t> global_expert_count, const placement* table = nullptr) {
  detail::counting_refusal(ranks, [&] {
    detail::send_counts_to_owners(detail::erase_scope(ranks), table, local_expert_count, global_expert_count);
  });
}

/// DeepSeek-V3's balancing: adds `rate * sign(mean load - load)` to each expert's bias. `loads` and `bias`
/// are `[experts]`. With a communicator it is collective, and first sums the ranks' own `loads`. Does not
/// wait for a GPU, and allocates only scratch space on first use. Throws `errc::invalid_argument` for a bad
/// view, or a rate that is not finite.
template <routing_scope Scope>
void update_bias(Scope&& scope, vector_view<const std::int32_t> loads, float rate, vector_view<float> bias) {
  detail::counting_refusal(scope,
                           [&] { detail::adjust_biases(detail::erase_scope(scope), loads, rate, bias); });
}

}  // namespace hmoe
