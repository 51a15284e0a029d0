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
                                                  const placement& current, const balance_options& options,
                                                  rebalance_report* report) {
  const detail::balance_problem job =
      detail::checked_job(expert_loads, nodes, options, std::ssize(current.slots()));
  detail::require(current.experts() == std::ssize(expert_loads) && current.ranks() == nodes.ranks(),
                  "the current placement has ", current.experts(), " experts on ", current.ranks(),
                  " ranks, but there are ", expert_loads.size(), " loads and ", nodes.ranks(), " ranks.");
  rebalance_report unread;
  return {current.experts(), detail::rebalance(job, nodes, detail::table_of(current), options,
                                               report != nullptr ? *report : unread)};
}

HMOE_DETAIL_INLINE std::int64_t experts_to_move(const placement& from, const placement& to) {
  detail::require(from.experts() == to.experts() && from.ranks() == to.ranks(), "one placement has ",
                  from.experts(), " experts on ", from.ranks(), " ranks, but the other has ", to.experts(),
                  " on ", to.ranks(), ".");
  return detail::count_transfers(detail::table_of(from), detail::table_of(to));
}

HMOE_DETAIL_INLINE placement shadowed_placement(std::span<const double> expert_loads, const placement& base,
                                                const shadow_options& options) {
  detail::slot_table table = detail::table_of(base);
  for (const auto& [rank, expert] : detail::choose_shadows(expert_loads, base, options).copies)
    table[rank].push_back(expert);
  return {base.experts(), table};
}

}  // namespace hmoe
