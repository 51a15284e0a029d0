/// @file
/// The placement and the nodes of a job that has lost ranks, or gained some. All are local, and allocate.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <hmoe/core/topology.hpp>
#include <hmoe/detail/recovery/surviving_table.hpp>
#include <hmoe/detail/values/survivors.hpp>
#include <hmoe/dispatch/placement.hpp>

namespace hmoe {

/// The table of the ranks that are not `lost`, numbered in order from 0. Each keeps its slots, so no weights
/// move. It throws `errc::invalid_argument`, naming the experts, if some have no replica left.
inline placement placement_without(const placement& table, const std::vector<int>& lost) {
  std::vector<std::vector<std::int32_t>> kept;
  for (const int rank : detail::surviving_ranks(table.ranks(), lost))
    kept.emplace_back(table.experts_of(rank).begin(), table.experts_of(rank).end());
  return detail::surviving_table(table.experts(), kept);
}

/// The nodes of the ranks that are not `lost`, numbered as by `placement_without`. Nodes keep their names.
inline topology topology_without(const topology& nodes, const std::vector<int>& lost) {
  const std::vector<int> left = detail::surviving_ranks(nodes.ranks(), lost);
  std::vector<std::string> names;
  names.reserve(left.size());
  for (const int rank : left) names.push_back(nodes.name_of(nodes.node_of(rank)));
  return topology::from_names(names);
}

/// The table with `new_ranks` more ranks after the last, which have no slots: where the weights are when
/// those ranks join.
inline placement placement_with(const placement& table, int new_ranks) {
  detail::require_in_range("new_ranks", new_ranks, 0, limits::ranks - table.ranks());
  std::vector<std::vector<std::int32_t>> all(table.ranks() + new_ranks);
  for (int rank = 0; rank < table.ranks(); ++rank)
    all[rank].assign(table.experts_of(rank).begin(), table.experts_of(rank).end());
  return {table.experts(), all};
}

}  // namespace hmoe
