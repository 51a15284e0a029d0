// Replicates hot experts, and spreads the slots over nodes and ranks.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include <hmoe/core/topology.hpp>
#include <hmoe/detail/dispatch/loads.hpp>
#include <hmoe/detail/dispatch/replica_search.hpp>
#include <hmoe/dispatch/balance_options.hpp>

namespace hmoe::detail {

using slot_table = std::vector<std::vector<std::int32_t>>;

/// Comparisons for one search over all nodes: some tens of milliseconds.
inline constexpr std::int64_t balance_budget = std::int64_t{1} << 23;

/// Near-equal numbers of slots. The odd ones go round the nodes, so that equal nodes stay near-equal too.
inline std::vector<bin_shape> slots_per_rank(const topology& nodes, std::int64_t slots) {
  std::vector<std::int32_t> order = first_integers(nodes.ranks());
  std::ranges::sort(order, {}, [&](int rank) { return std::pair(nodes.local_index(rank), rank); });
  std::vector<bin_shape> ranks(nodes.ranks(), {.items = slots / nodes.ranks()});
  for (std::int64_t odd = 0; odd < slots % nodes.ranks(); ++odd) ++ranks[order[odd]].items;
  return ranks;
}

/// How many groups each node takes, in proportion to its ranks. Empty if groups cannot stay within nodes.
inline std::vector<bin_shape> groups_per_node(const topology& nodes, std::span<const bin_shape> ranks,
                                              std::int64_t groups, std::int64_t group_size) {
  if (groups % nodes.nodes() != 0) return {};
  std::vector<bin_shape> shapes;
  std::vector<std::pair<double, int>> offers;  // ranks per group, if the node took one more
  for (int node = 0; node < nodes.nodes(); ++node) {
    std::int64_t slots = 0;
    for (const int rank : nodes.ranks_of(node)) slots += ranks[rank].items;
    if (slots < group_size) return {};
    shapes.push_back({.items = 1, .workers = static_cast<double>(nodes.ranks_of(node).size())});
    for (std::int64_t held = 2; held <= slots / group_size; ++held) {
      offers.emplace_back(-shapes.back().workers / static_cast<double>(held), node);
    }
  }
  const std::int64_t unplaced = groups - nodes.nodes();
  if (std::ssize(offers) < unplaced) return {};
  std::ranges::sort(offers);
  for (std::int64_t offer = 0; offer < unplaced; ++offer) ++shapes[offers[offer].second].items;
  return shapes;
}

/// Fills the slots of the ranks `members` with `experts`.
inline void balance_within(std::span<const double> loads, std::span<const std::int32_t> experts,
                           std::span<const int> members, std::span<const bin_shape> ranks,
                           std::int64_t budget, slot_table& table) {
  std::vector<double> own_loads;
  for (const std::int32_t expert : experts) own_loads.push_back(loads[expert]);
  std::vector<bin_shape> own_ranks;
  for (const int rank : members) own_ranks.push_back(ranks[rank]);
  const replica_search search(std::move(own_loads), std::move(own_ranks), {budget});
  for (std::size_t member = 0; member < members.size(); ++member) {
    std::vector<std::int32_t>& held = table[members[member]];
    for (const std::int32_t item : search.best().items_of(member)) held.push_back(experts[item]);
    std::ranges::sort(held);
  }
}

inline placement balance_each_node(std::span<const double> loads, const topology& nodes,
                                   std::span<const bin_shape> ranks, const packing& groups,
                                   std::int32_t group_size) {
  slot_table table(nodes.ranks());
  for (int node = 0; node < nodes.nodes(); ++node) {
    std::vector<std::int32_t> experts;
    for (const std::int32_t group : groups.items_of(node)) {
      for (std::int32_t i = 0; i < group_size; ++i) experts.push_back(group * group_size + i);
    }
    balance_within(loads, experts, nodes.ranks_of(node), ranks, balance_budget / nodes.nodes(), table);
  }
  return {std::ssize(loads), table};
}

inline placement balance(std::span<const double> expert_loads, const topology& nodes,
                         const balance_options& options) {
  const std::int64_t experts = std::ssize(expert_loads);
  const std::int64_t slots = options.slots == 0 ? experts : options.slots;
  require_in_range("the number of loads", experts, 1, limits::experts);
  require_in_range("the topology's number of ranks", nodes.ranks(), 1, limits::ranks);
  require_in_range("slots", slots, experts, limits::experts);
  require(options.groups >= 1 && experts % options.groups == 0, "groups is ", options.groups,
          "; it must divide the ", experts, " experts.");
  check_loads(expert_loads);

  const auto group_size = static_cast<std::int32_t>(experts / options.groups);
  const std::vector<bin_shape> ranks = slots_per_rank(nodes, slots);
  const std::vector<bin_shape> node_shapes = groups_per_node(nodes, ranks, options.groups, group_size);
  if (node_shapes.empty()) {
    slot_table table(nodes.ranks());
    balance_within(expert_loads, first_integers(experts), first_integers(nodes.ranks()), ranks,
                   balance_budget, table);
    return {experts, table};
  }

  std::vector<double> group_loads(options.groups);
  for (std::int64_t expert = 0; expert < experts; ++expert) {
    group_loads[expert / group_size] += expert_loads[expert];
  }
  packing groups(group_loads, first_integers(options.groups), node_shapes);
  placement greedy = balance_each_node(expert_loads, nodes, ranks, groups, group_size);

  // Evener nodes usually make evener ranks, but not if they gather the experts that most need replicas.
  const double greedy_peak = groups.peak();
  search_budget budget{balance_budget};
  groups.improve(budget);
  if (groups.peak() == greedy_peak) return greedy;
  placement evener = balance_each_node(expert_loads, nodes, ranks, groups, group_size);
  const auto peak = [&](const placement& table) {
    return std::ranges::max(loads_of_ranks(expert_loads, table));
  };
  return peak(evener) < peak(greedy) ? evener : greedy;
}

}  // namespace hmoe::detail
