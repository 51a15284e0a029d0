// Makes a balanced table that is close to the current one.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <tuple>
#include <utility>
#include <vector>

#include <hmoe/detail/placement/resizing.hpp>

namespace hmoe::detail {

/// A rebalance has further to go than a mended table, and a transfer that it saves takes longer than this.
inline constexpr std::int64_t rebalance_budget = 8 * balance_budget;

/// The slots of `after` whose expert is not in `before`.
inline std::int64_t count_new(std::vector<std::int32_t> before, std::span<const std::int32_t> after) {
  std::ranges::sort(before);
  return std::ranges::count_if(
      after, [&](std::int32_t expert) { return !std::ranges::binary_search(before, expert); });
}

inline std::int64_t count_transfers(const slot_table& from, const slot_table& to) {
  std::int64_t count = 0;
  for (std::size_t rank = 0; rank < to.size(); ++rank) count += count_new(from[rank], to[rank]);
  return count;
}

/// Orders each rank's experts so that those which it had are in the slots that they had.
inline slot_table in_old_slots(const slot_table& current, slot_table next) {
  for (std::size_t rank = 0; rank < next.size(); ++rank) {
    std::vector<std::int32_t>& held = next[rank];
    const std::vector<std::int32_t>& old = current[rank];
    const auto settled = [&](std::size_t slot) { return slot < old.size() && held[slot] == old[slot]; };
    for (std::size_t slot = 0; slot < std::min(old.size(), held.size()); ++slot) {
      for (std::size_t other = 0; other < held.size() && !settled(slot); ++other) {
        if (held[other] == old[slot] && !settled(other)) std::swap(held[slot], held[other]);
      }
    }
  }
  return next;
}

/// Brings the loads within `goal`, or near it with the changes that pay. Loads are over the mean.
inline void approach(slot_search& search, rank_load goal) {
  // Changes that only make room for others, or that serve the direct paths, beyond as many as have helped.
  constexpr std::int64_t spare_changes = 8;
  constexpr int most_splits = 4;
  // Where the goal is out of reach, no weights move for less than this.
  constexpr double least_worthwhile_gain = 1.01;
  const rank_load for_plans{goal.equal, slot_search::any_load};
  const auto reached = [&] { return at_most(search.peaks().equal, goal.equal); };
  search.even_out(for_plans, for_plans);
  for (int split = 0; split < most_splits && !reached() && search.split_heaviest_expert(); ++split)
    search.even_out(for_plans, for_plans, spare_changes);
  // Aiming at the mean also moves load among the other ranks, and so makes room.
  search.even_out({1, slot_search::any_load}, for_plans, search.changes() + spare_changes);
  if (!reached()) return search.undo_needless_changes(least_worthwhile_gain);
  const std::int64_t needed = search.changes();
  search.even_out(goal, goal, needed + spare_changes);
  search.even_out(for_plans, for_plans, spare_changes);
  if (!reached()) search.undo_to(needed);
}

/// Changes a few of the part's slots of `table`.
inline void adjust(const balance_problem& part, rank_load goal, std::int64_t budget, slot_table& table) {
  std::map<std::int32_t, std::int32_t> own_ids;
  for (const std::int32_t expert : part.experts) own_ids.emplace(expert, std::ssize(own_ids));
  slot_table loaded;
  for (const int rank : part.members) {
    std::vector<std::int32_t>& held = loaded.emplace_back();
    for (const std::int32_t expert : table[rank]) {
      if (own_ids.contains(expert)) held.push_back(own_ids[expert]);
    }
  }
  std::optional<slot_search> search(std::in_place, part, table_resizer(part, loaded).table(),
                                    search_budget{budget}, loaded);
  // `balanced_placement` repeats an expert on a rank where that is evener, and such a table may stay.
  const auto is_valid = [&] { return part.min_replicas == 1 && search->holds_every_expert(); };
  const bool will_do = is_valid() && search->table() == loaded && at_most(part.peak(loaded), goal.equal);
  // Only the smallest nodes can leave no way to `min_replicas` by single changes.
  if (!will_do && !search->mend() && !is_valid())
    search.emplace(part, dealt_table(part), search_budget{budget}, loaded);
  if (const double mean = part.mean(); mean > 0) approach(*search, {goal.equal / mean, goal.nearest / mean});
  part.copy_to_job(search->table(), table);
}

/// By node: its groups. Each goes where it has the most slots now, while that node has room.
inline slot_table current_groups(const balance_problem& job, const slot_table& current,
                                 std::span<const bin_shape> room, std::int64_t groups) {
  const std::int64_t group_size = std::ssize(job.loads) / groups;
  std::map<std::pair<std::int32_t, int>, std::int64_t> slots;  // by group and node
  for (std::size_t rank = 0; rank < current.size(); ++rank) {
    for (const std::int32_t expert : current[rank])
      ++slots[{static_cast<std::int32_t>(expert / group_size), job.node_of[rank]}];
  }
  std::vector<std::tuple<std::int64_t, std::int32_t, int>> claims;
  claims.reserve(slots.size());
  for (const auto& [place, count] : slots) claims.emplace_back(-count, place.first, place.second);
  std::ranges::sort(claims);
  slot_table held(room.size());
  std::vector<bool> placed(groups);
  const auto offer = [&](std::int32_t group, int node) {
    if (placed[group] || std::ssize(held[node]) == room[node].items) return;
    held[node].push_back(group);
    placed[group] = true;
  };
  for (const auto& [count, group, node] : claims) offer(group, node);
  for (std::int32_t group = 0; group < groups; ++group) {
    for (int node = 0; !placed[group]; ++node) offer(group, node);
  }
  return held;
}

/// Keeps the groups within nodes. A group changes its node only if no table could otherwise reach the goal.
inline slot_table adjust_by_node(const balance_problem& job, const topology& nodes, const slot_table& current,
                                 std::span<const bin_shape> node_shapes, std::int64_t group_count,
                                 rank_load goal) {
  const auto group_size = static_cast<std::int32_t>(std::ssize(job.loads) / group_count);
  packing groups(loads_of_groups(job, group_count), current_groups(job, current, node_shapes, group_count),
                 node_shapes);
  search_budget budget{balance_budget};
  groups.improve(budget, goal.equal);
  slot_table next = current;
  for (const balance_problem& part : split_by_groups(job, nodes, groups, group_size))
    adjust(part, goal, rebalance_budget / nodes.nodes(), next);
  return next;
}

inline slot_table rebalance(balance_problem job, const topology& nodes, const slot_table& current,
                            const balance_options& options, rebalance_report& report) {
  const slot_table fresh = balance(job, nodes, options.groups);
  const double scale = 1 + options.tolerance;
  const rank_load goal{job.peak(fresh) * scale,
                       job.planned_only ? slot_search::any_load
                                        : editable_table(job, fresh).peaks().nearest * job.mean() * scale};
  const std::vector<bin_shape> node_shapes = group_shapes(job, nodes, options.groups);
  keep_odd_slots(job, current, !node_shapes.empty());
  slot_table next = current;
  if (node_shapes.empty())
    adjust(job, goal, rebalance_budget, next);
  else
    next = adjust_by_node(job, nodes, current, node_shapes, options.groups, goal);
  report = {.within_tolerance = at_most(job.peak(next), goal.equal),
            .busiest_load = job.peak(next),
            .busiest_from_scratch = job.peak(fresh)};
  return in_old_slots(current, next);
}

}  // namespace hmoe::detail
