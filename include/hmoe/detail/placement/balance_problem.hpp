// What the balancer's searches share: experts to put on ranks, and the tables that they make.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <span>
#include <vector>

#include <hmoe/detail/placement/packing.hpp>
#include <hmoe/dispatch/placement.hpp>

namespace hmoe::detail {

/// By rank: the expert in each slot.
using slot_table = std::vector<std::vector<std::int32_t>>;

inline slot_table table_of(const placement& where) {
  slot_table table;
  table.reserve(where.ranks());
  for (int rank = 0; rank < where.ranks(); ++rank)
    table.emplace_back(where.experts_of(rank).begin(), where.experts_of(rank).end());
  return table;
}

inline bool repeats_an_expert(slot_table table) {
  return std::ranges::any_of(table, [](std::vector<std::int32_t>& held) {
    std::ranges::sort(held);
    return std::ranges::adjacent_find(held) != held.end();
  });
}

/// The whole job, or one node with its groups. Its experts, ranks and nodes are numbered from 0.
struct balance_problem {
  std::vector<double> loads{};     ///< By expert.
  std::vector<bin_shape> ranks{};  ///< Each rank's slots.
  std::vector<int> node_of{};      ///< By rank.
  std::vector<int> node_sizes{};   ///< In ranks.
  std::int32_t min_replicas = 1;   ///< On different ranks.
  bool planned_only = true;  ///< Whether replicas always share their rows equally, as they do in one node.
  std::vector<std::int32_t> experts{};  ///< Their ids in the job.
  std::vector<int> members{};           ///< The ranks' numbers in the job.

  std::int32_t min_nodes() const { return std::min(min_replicas, static_cast<int>(node_sizes.size())); }
  double mean() const {
    return std::accumulate(loads.begin(), loads.end(), 0.0) / static_cast<double>(ranks.size());
  }
  std::int64_t slots() const {
    std::int64_t total = 0;
    for (const bin_shape& rank : ranks) total += rank.items;
    return total;
  }
  std::vector<std::int64_t> slots_by_node() const {
    std::vector<std::int64_t> totals(node_sizes.size());
    for (std::size_t rank = 0; rank < ranks.size(); ++rank) totals[node_of[rank]] += ranks[rank].items;
    return totals;
  }
  /// Whether some rank has more slots than there are experts.
  bool must_repeat() const {
    return std::ranges::max(ranks, {}, &bin_shape::items).items > std::ssize(loads);
  }

  /// The busiest rank's load, when each expert's is split equally among its slots.
  double peak(const slot_table& table) const {
    std::vector<std::int32_t> replicas(loads.size());
    for (const std::vector<std::int32_t>& held : table) {
      for (const std::int32_t expert : held) ++replicas[expert];
    }
    double most = 0;
    for (const std::vector<std::int32_t>& held : table) {
      double load = 0;
      for (const std::int32_t expert : held) load += loads[expert] / replicas[expert];
      most = std::max(most, load);
    }
    return most;
  }

  /// Writes these ranks' part of the job's table.
  void copy_to_job(const slot_table& table, slot_table& job) const {
    for (std::size_t rank = 0; rank < members.size(); ++rank) {
      job[members[rank]].clear();
      for (const std::int32_t expert : table[rank]) job[members[rank]].push_back(experts[expert]);
      std::ranges::sort(job[members[rank]]);
    }
  }
};

/// Loads that differ by less are equal, but for the order of their sums.
inline bool at_most(double load, double limit) {
  constexpr double rounding = 1e-13;
  return load <= limit * (1 + rounding);
}

}  // namespace hmoe::detail
