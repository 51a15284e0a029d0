// Replicates hot experts, and spreads the slots over nodes and ranks.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <tuple>
#include <utility>
#include <vector>

#include <hmoe/core/topology.hpp>
#include <hmoe/detail/placement/full_search.hpp>
#include <hmoe/detail/placement/loads.hpp>
#include <hmoe/detail/placement/replica_search.hpp>
#include <hmoe/detail/placement/slot_search.hpp>
#include <hmoe/dispatch/balance_options.hpp>

namespace hmoe::detail {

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

inline balance_problem whole_job(std::span<const double> loads, const topology& nodes, std::int64_t slots,
                                 const balance_options& options) {
  balance_problem job{.loads = {loads.begin(), loads.end()},
                      .ranks = slots_per_rank(nodes, slots),
                      .min_replicas = static_cast<std::int32_t>(options.min_replicas),
                      .planned_only = options.planned_only,
                      .experts = first_integers(loads.size()),
                      .members = first_integers(nodes.ranks())};
  for (int rank = 0; rank < nodes.ranks(); ++rank) job.node_of.push_back(nodes.node_of(rank));
  for (int node = 0; node < nodes.nodes(); ++node)
    job.node_sizes.push_back(static_cast<int>(nodes.ranks_of(node).size()));
  return job;
}

/// The part of the job in which one node holds `experts`.
inline balance_problem one_node(const balance_problem& job, std::span<const int> members,
                                std::vector<std::int32_t> experts) {
  balance_problem part{.node_of = std::vector<int>(members.size()),
                       .node_sizes = {static_cast<int>(members.size())},
                       .min_replicas = job.min_replicas,
                       .experts = std::move(experts),
                       .members = {members.begin(), members.end()}};
  for (const std::int32_t expert : part.experts) part.loads.push_back(job.loads[expert]);
  for (const int rank : members) part.ranks.push_back(job.ranks[rank]);
  return part;
}

/// Whether every expert can be on enough nodes, of which none counts twice.
inline bool nodes_have_room(const balance_problem& job) {
  std::int64_t usable = 0;
  for (const std::int64_t slots : job.slots_by_node()) usable += std::min(slots, std::ssize(job.loads));
  return usable >= job.min_nodes() * std::ssize(job.loads);
}

/// Checks the arguments. `usual_slots` stands in for 0 slots.
inline balance_problem checked_job(std::span<const double> loads, const topology& nodes,
                                   const balance_options& options, std::int64_t usual_slots = 0) {
  const std::int64_t experts = std::ssize(loads);
  require_in_range("the number of loads", experts, 1, limits::experts);
  require_in_range("the topology's number of ranks", nodes.ranks(), 1, limits::ranks);
  require_in_range("min_replicas", options.min_replicas, 1,
                   std::min<std::int64_t>(nodes.ranks(), limits::experts / experts));
  const std::int64_t least_slots = experts * options.min_replicas;
  const std::int64_t slots = options.slots == 0 ? std::max(least_slots, usual_slots) : options.slots;
  require_in_range("slots", slots, least_slots, limits::experts);
  require(options.groups >= 1 && experts % options.groups == 0, "groups is ", options.groups,
          "; it must divide the ", experts, " experts.");
  require(std::isfinite(options.tolerance) && options.tolerance >= 0, "tolerance is ", options.tolerance,
          "; it must be finite and not negative.");
  check_loads(loads);

  balance_problem job = whole_job(loads, nodes, slots, options);
  if (nodes_have_room(job)) return job;
  std::int64_t each_rank = slots / nodes.ranks();
  while (!nodes_have_room(job)) job.ranks.assign(nodes.ranks(), {.items = ++each_rank});
  if (options.slots == 0) {
    require_in_range("the number of slots that min_replicas needs", job.slots(), 1, limits::experts);
    return job;
  }
  fail(errc::invalid_argument, "min_replicas is ", options.min_replicas, ", but with ", slots,
       " slots the smaller nodes have too few to put every expert on ", job.min_nodes(), " nodes; give ",
       each_rank * nodes.ranks(), " slots, or a topology of one node if different ranks are enough.");
}

/// Deals the experts round and round, to the largest nodes first. It has no fault if the nodes have room.
inline slot_table dealt_table(const balance_problem& problem) {
  const std::vector<std::int64_t> node_slots = problem.slots_by_node();
  std::vector<std::int32_t> order = first_integers(problem.ranks.size());
  std::ranges::sort(order, {}, [&](int rank) {
    return std::tuple(-node_slots[problem.node_of[rank]], problem.node_of[rank], rank);
  });
  slot_table table(order.size());
  std::size_t dealt = 0;
  for (const int rank : order) {
    while (std::ssize(table[rank]) < problem.ranks[rank].items)
      table[rank].push_back(static_cast<std::int32_t>(dealt++ % problem.loads.size()));
  }
  return table;
}

/// The evenest table found that has enough replicas, and no expert twice on a rank unless it must.
inline slot_table without_faults(const balance_problem& problem, const slot_table& evenest,
                                 std::int64_t budget) {
  const double goal = problem.peak(evenest);
  std::optional<slot_search> search(std::in_place, problem, evenest, search_budget{budget});
  if (!search->mend()) search.emplace(problem, dealt_table(problem), search_budget{budget});
  if (at_most(problem.peak(search->table()), goal)) return search->table();
  search->even_out({1, slot_search::any_load}, {goal / problem.mean(), slot_search::any_load});
  const double peak = problem.peak(search->table());
  if (at_most(peak, goal) || problem.min_replicas > 1 || problem.slots() > full_search::most_slots)
    return search->table();
  const full_search all(problem, peak * (1 - least_gain), {budget});
  return all.best().empty() ? search->table() : all.best();
}

/// Rows that stay in their node load replicas unequally, if nodes differ in their replicas or their demand.
/// This evens that out too, at little cost to a plan's loads, whose peak stays within `limit`.
inline slot_table suit_nearest_replicas(const balance_problem& problem, slot_table table, double limit,
                                        std::int64_t budget) {
  // Less than loads drift between rebalances. With no slack, replicas would gather in one node, and rows
  // travel.
  constexpr double nearest_slack = 1.05;
  constexpr double equal_slack = 1.01;
  rank_load best = editable_table(problem, table).peaks();
  const rank_load aim{best.equal, best.equal * nearest_slack};
  limit = std::min(limit, problem.peak(table) * equal_slack);
  // Some changes pay only after others have made up for them. So each try starts with more room for a plan's
  // loads.
  for (const double room : {1.0, 1.1, 1.3}) {
    if (best.nearest <= aim.nearest * equal_slack) break;
    slot_search search(problem, table, {budget / 2});
    search.even_out({aim.equal * room, aim.nearest}, {aim.equal * room, aim.nearest});
    search.even_out(aim, {limit / problem.mean(), aim.nearest});
    if (!at_most(problem.peak(search.table()), limit) || search.peaks().nearest >= best.nearest) continue;
    best = search.peaks();
    table = search.table();
  }
  return table;
}

/// Fills the job's table, part by part. A rank repeats an expert only if its load would else pass `limit`.
inline slot_table balance_parts(std::span<const balance_problem> parts, int ranks, double limit) {
  const std::int64_t budget = balance_budget / std::ssize(parts);
  slot_table job(ranks);
  for (const balance_problem& part : parts) {
    const slot_table evenest = replica_search(part, {budget}).best();
    const slot_table spread = without_faults(part, evenest, budget);
    if (at_most(part.peak(spread), std::max(limit, part.peak(evenest))))
      part.copy_to_job(part.planned_only ? spread : suit_nearest_replicas(part, spread, limit, budget), job);
    else
      part.copy_to_job(evenest, job);
  }
  return job;
}

inline double eplb_peak_of(std::span<const balance_problem> parts) {
  double peak = 0;
  for (const balance_problem& part : parts)
    peak = std::max(peak, part.peak(replica_search(part, {0}).best()));
  return peak;
}

inline std::vector<double> loads_of_groups(const balance_problem& job, std::int64_t groups) {
  std::vector<double> loads(groups);
  for (const std::int32_t expert : job.experts)
    loads[expert / (std::ssize(job.loads) / groups)] += job.loads[expert];
  return loads;
}

inline std::vector<balance_problem> split_by_groups(const balance_problem& job, const topology& nodes,
                                                    const packing& groups, std::int32_t group_size) {
  std::vector<balance_problem> parts;
  for (int node = 0; node < nodes.nodes(); ++node) {
    std::vector<std::int32_t> experts;
    for (const std::int32_t group : groups.items_of(node)) {
      for (std::int32_t i = 0; i < group_size; ++i) experts.push_back(group * group_size + i);
    }
    parts.push_back(one_node(job, nodes.ranks_of(node), std::move(experts)));
  }
  return parts;
}

/// How many groups each node takes. Empty if they do not stay within nodes.
inline std::vector<bin_shape> group_shapes(const balance_problem& job, const topology& nodes,
                                           std::int64_t groups) {
  if (job.min_replicas > 1) return {};
  return groups_per_node(nodes, job.ranks, groups, std::ssize(job.loads) / groups);
}

inline slot_table balance(const balance_problem& job, const topology& nodes, std::int64_t group_count) {
  const std::vector<bin_shape> node_shapes = group_shapes(job, nodes, group_count);
  if (node_shapes.empty()) {
    const std::span whole(&job, 1);
    return balance_parts(whole, nodes.ranks(),
                         job.min_replicas > 1 ? slot_search::any_load : eplb_peak_of(whole));
  }

  const auto group_size = static_cast<std::int32_t>(std::ssize(job.loads) / group_count);
  packing groups(loads_of_groups(job, group_count), first_integers(group_count), node_shapes);
  const std::vector<balance_problem> parts = split_by_groups(job, nodes, groups, group_size);
  const double limit = eplb_peak_of(parts);
  slot_table greedy = balance_parts(parts, nodes.ranks(), limit);

  // Evener nodes usually make evener ranks, but not if they gather the experts that most need replicas.
  const double greedy_peak = groups.peak();
  search_budget budget{balance_budget};
  groups.improve(budget);
  if (groups.peak() == greedy_peak) return greedy;
  slot_table evener = balance_parts(split_by_groups(job, nodes, groups, group_size), nodes.ranks(), limit);
  const auto flaws = [&](const slot_table& table) {
    return std::pair(repeats_an_expert(table), job.peak(table));
  };
  return at_most(job.peak(evener), limit) && flaws(evener) < flaws(greedy) ? evener : greedy;
}

}  // namespace hmoe::detail
