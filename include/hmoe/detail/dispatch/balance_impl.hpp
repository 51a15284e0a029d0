// Defines the functions of <hmoe/dispatch/balance.hpp>.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include <hmoe/detail/dispatch/balancer.hpp>
#include <hmoe/detail/dispatch/shadows.hpp>
#include <hmoe/detail/values/definitions.hpp>

namespace hmoe {

HMOE_DETAIL_INLINE std::vector<double> rank_loads(std::span<const double> expert_loads,
                                                  const placement& table) {
  return detail::loads_of_ranks(expert_loads, table);
}

HMOE_DETAIL_INLINE placement balanced_placement(std::span<const double> expert_loads, const topology& nodes,
                                                const balance_options& options) {
  return detail::balance(expert_loads, nodes, options);
}

HMOE_DETAIL_INLINE placement shadowed_placement(std::span<const double> expert_loads, const placement& base,
                                                const shadow_options& options) {
  const std::vector<std::int32_t> shadows = detail::choose_shadows(expert_loads, base, options);
  std::vector<std::vector<std::int32_t>> table;
  for (int rank = 0; rank < base.ranks(); ++rank) {
    const std::span<const std::int32_t> own = base.experts_of(rank);
    std::vector<std::int32_t>& held = table.emplace_back(own.begin(), own.end());
    for (const std::int32_t expert : shadows) {
      if (std::ranges::find(own, expert) == own.end()) held.push_back(expert);
    }
  }
  return {base.experts(), table};
}

}  // namespace hmoe
