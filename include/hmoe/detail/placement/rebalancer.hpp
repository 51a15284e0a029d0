// Makes a balanced table that is close to the current one.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include <hmoe/detail/placement/balancer.hpp>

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

/// For each of `places` in turn, the one of `lists` not yet taken that brings it the fewest new experts,
/// among those that `fit(list, place)`. Fitting must be an equivalence.
template <class Fit>
std::vector<std::int32_t> match_lists(const slot_table& places, const slot_table& lists, const Fit& fit) {
  std::vector<std::int32_t> taken = first_integers(lists.size());
  for (std::size_t place = 0; place < places.size(); ++place) {
    const auto best = std::ranges::min_element(std::span(taken).subspan(place), {}, [&](std::int32_t list) {
      return fit(list, place) ? count_new(places[place], lists[list]) : INT64_MAX;
    });
    std::swap(taken[place], *best);
  }
  return taken;
}

/// Exchanges like nodes of `fresh`, and like ranks of a node, which changes neither its loads nor its spread.
inline slot_table renumber_toward(const slot_table& current, const slot_table& fresh, const topology& nodes) {
  const auto of_node = [&](const slot_table& table, int node) {
    slot_table part;
    for (const int rank : nodes.ranks_of(node)) part.push_back(table[rank]);
    return part;
  };
  const auto by_node = [&](const slot_table& table) {
    slot_table joined(nodes.nodes());
    for (int rank = 0; rank < nodes.ranks(); ++rank)
      std::ranges::copy(table[rank], std::back_inserter(joined[nodes.node_of(rank)]));
    return joined;
  };
  const auto slots = [&](int rank) { return fresh[rank].size(); };
  const std::vector<std::int32_t> node_from =
      match_lists(by_node(current), by_node(fresh), [&](int one, int other) {
        return std::ranges::equal(nodes.ranks_of(one), nodes.ranks_of(other), {}, slots, slots);
      });
  slot_table next(nodes.ranks());
  for (int node = 0; node < nodes.nodes(); ++node) {
    const slot_table lists = of_node(fresh, node_from[node]);
    const std::vector<std::int32_t> rank_from =
        match_lists(of_node(current, node), lists,
                    [&](int one, int other) { return lists[one].size() == lists[other].size(); });
    for (std::size_t i = 0; i < lists.size(); ++i) next[nodes.ranks_of(node)[i]] = lists[rank_from[i]];
  }
  return next;
}

/// Gives each rank its number of slots. It drops the experts that have the most replicas, and adds those that
/// have the fewest.
inline slot_table resized(const balance_problem& problem, slot_table table) {
  std::vector<std::int32_t> replicas(problem.loads.size());
  for (const std::vector<std::int32_t>& held : table) {
    for (const std::int32_t expert : held) ++replicas[expert];
  }
  const auto plenty = [&](std::int32_t expert) {
    return std::pair(std::min(replicas[expert], problem.min_replicas + 1),
                     -problem.loads[expert] / (replicas[expert] + 1));
  };
  for (std::size_t rank = 0; rank < table.size(); ++rank) {
    while (std::ssize(table[rank]) > problem.ranks[rank].items) {
      const auto dropped = std::ranges::max_element(table[rank], {}, plenty);
      --replicas[*dropped];
      table[rank].erase(dropped);
    }
  }
  const std::vector<std::int32_t> everyone = first_integers(replicas.size());
  for (std::size_t rank = 0; rank < table.size(); ++rank) {
    while (std::ssize(table[rank]) < problem.ranks[rank].items)
      ++replicas[table[rank].emplace_back(std::ranges::min(everyone, {}, plenty))];
  }
  return table;
}

/// Changes the part's slots of `table` until its ranks' loads are within `goal`. False if it cannot.
inline bool adjust(const balance_problem& part, rank_load goal, std::int64_t budget, slot_table& table) {
  slot_table loaded;
  for (const int rank : part.members) {
    std::vector<std::int32_t>& held = loaded.emplace_back();
    for (const std::int32_t expert : table[rank]) {
      held.push_back(
          static_cast<std::int32_t>(std::ranges::lower_bound(part.experts, expert) - part.experts.begin()));
    }
  }
  slot_search search(part, resized(part, loaded), {budget}, loaded);
  if (!search.mend()) return false;
  if (const double mean = part.mean(); mean > 0) {
    const rank_load enough{goal.equal / mean, goal.nearest / mean};
    search.even_out(enough, enough);
    // Aiming at the mean also moves load among the other ranks, and so makes room.
    search.even_out({1, enough.nearest}, {enough.equal, slot_search::any_load});
  }
  part.copy_to_job(search.table(), table);
  return at_most(part.peak(search.table()), goal.equal);
}

/// A part for each node, with the groups that it holds now. Empty if a group is split, or a node lacks room.
inline std::vector<balance_problem> current_parts(const balance_problem& job, const topology& nodes,
                                                  const slot_table& current, std::int64_t groups) {
  constexpr int nowhere = -1;
  const std::int64_t group_size = std::ssize(job.loads) / groups;
  std::vector<int> node_of_group(groups, nowhere);
  for (int rank = 0; rank < nodes.ranks(); ++rank) {
    for (const std::int32_t expert : current[rank]) {
      const int before = std::exchange(node_of_group[expert / group_size], nodes.node_of(rank));
      if (before != nowhere && before != nodes.node_of(rank)) return {};
    }
  }
  slot_table experts(nodes.nodes());
  for (const std::int32_t expert : job.experts) experts[node_of_group[expert / group_size]].push_back(expert);
  std::vector<balance_problem> parts;
  for (int node = 0; node < nodes.nodes(); ++node) {
    const balance_problem& part = parts.emplace_back(one_node(job, nodes.ranks_of(node), experts[node]));
    if (part.loads.empty() || part.slots() < std::ssize(part.loads)) return {};
  }
  return parts;
}

inline slot_table rebalance(const balance_problem& job, const topology& nodes, const slot_table& current,
                            const balance_options& options) {
  const slot_table fresh = renumber_toward(current, balance(job, nodes, options.groups), nodes);
  const double scale = 1 + options.tolerance;
  const rank_load goal{job.peak(fresh) * scale,
                       job.planned_only ? slot_search::any_load
                                        : editable_table(job, fresh).peaks().nearest * job.mean() * scale};
  const std::vector<balance_problem> parts = group_shapes(job, nodes, options.groups).empty()
                                                 ? std::vector{job}
                                                 : current_parts(job, nodes, current, options.groups);
  slot_table adjusted = current;
  const bool reached = !parts.empty() && std::ranges::all_of(parts, [&](const balance_problem& part) {
    return adjust(part, goal, rebalance_budget / std::ssize(parts), adjusted);
  });
  const bool closer = reached && count_transfers(current, adjusted) <= count_transfers(current, fresh);
  return in_old_slots(current, closer ? adjusted : fresh);
}

}  // namespace hmoe::detail
