// Defines the functions of <hmoe/dispatch/balance.hpp>.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include <hmoe/detail/placement/rebalancer.hpp>
#include <hmoe/detail/placement/shadows.hpp>
#include <hmoe/detail/values/definitions.hpp>

namespace hmoe {

HMOE_DETAIL_INLINE std::vector<double> rank_loads(std::span<const double> expert_loads,
                                                  const placement& table) {
  return detail::loads_of_ranks(expert_loads, table);
}

HMOE_DETAIL_INLINE placement balanced_placement(std::span<const double> expert_loads, const topology& nodes,
                                                const balance_options& options) {
  const detail::balance_problem job = detail::checked_job(expert_loads, nodes, options);
  return {std::ssize(expert_loads), detail::balance(job, nodes, options.groups)};
}

HMOE_DETAIL_INLINE placement rebalanced_placement(std::span<const double> expert_loads, const topology& nodes,
                                                  const placement& current, const balance_options& options) {
  const detail::balance_problem job =
      detail::checked_job(expert_loads, nodes, options, std::ssize(current.slots()));
  detail::require(current.experts() == std::ssize(expert_loads) && current.ranks() == nodes.ranks(),
                  "the current placement has ", current.experts(), " experts on ", current.ranks(),
                  " ranks, but there are ", expert_loads.size(), " loads and ", nodes.ranks(), " ranks.");
  return {current.experts(), detail::rebalance(job, nodes, detail::table_of(current), options)};
}

HMOE_DETAIL_INLINE std::int64_t experts_to_move(const placement& from, const placement& to) {
  detail::require(from.experts() == to.experts() && from.ranks() == to.ranks(), "one placement has ",
                  from.experts(), " experts on ", from.ranks(), " ranks, but the other has ", to.experts(),
                  " on ", to.ranks(), ".");
  return detail::count_transfers(detail::table_of(from), detail::table_of(to));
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
