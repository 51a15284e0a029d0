// Gives a table the numbers of slots that its ranks are to have, with few changes.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#include <hmoe/detail/placement/balancer.hpp>

namespace hmoe::detail {

/// Gives the odd slots to the ranks that have the most now, if the nodes then still have room.
inline void keep_odd_slots(balance_problem& job, const slot_table& current, bool within_nodes) {
  balance_problem kept = job;
  const auto zone = [&](int rank) { return within_nodes ? job.node_of[rank] : 0; };
  std::vector<std::int32_t> have = first_integers(current.size());
  std::vector<std::int32_t> get = have;
  std::ranges::sort(get, {}, [&](int rank) { return std::tuple(zone(rank), -job.ranks[rank].items, rank); });
  std::ranges::sort(have, {}, [&](int rank) {
    return std::tuple(zone(rank), -std::ssize(current[rank]), -job.ranks[rank].items, rank);
  });
  for (std::size_t i = 0; i < have.size(); ++i) kept.ranks[have[i]] = job.ranks[get[i]];
  if (nodes_have_room(kept)) job = std::move(kept);
}

/// It drops the experts that have the most replicas, and adds those that have the fewest.
class table_resizer {
 public:
  table_resizer(const balance_problem& problem, slot_table start)
      : problem_(problem), table_(std::move(start)), holders_(problem.loads.size()), loads_(table_.size()) {
    for (int rank = 0; rank < std::ssize(table_); ++rank) {
      for (const std::int32_t expert : table_[rank]) holders_[expert].push_back(rank);
    }
    for (int rank = 0; rank < std::ssize(table_); ++rank) drop_from(rank);
    for (int rank = 0; rank < std::ssize(table_); ++rank) {
      for (const std::int32_t expert : table_[rank]) loads_[rank] += share(expert, 0);
      if (room(rank) > 0) with_room_.push_back(rank);
    }
    fill();
  }

  const slot_table& table() const { return table_; }

 private:
  /// The least needs a slot most.
  using plenty = std::tuple<std::int64_t, double, std::int32_t>;

  std::int64_t room(int rank) const { return problem_.ranks[rank].items - std::ssize(table_[rank]); }
  std::int64_t replicas(std::int32_t expert) const { return std::ssize(holders_[expert]); }
  double share(std::int32_t expert, int more) const {
    return problem_.loads[expert] / static_cast<double>(replicas(expert) + more);
  }

  void drop_from(int rank) {
    const auto dispensable = [&](std::int32_t expert) {
      return std::pair(std::min<std::int64_t>(replicas(expert), problem_.min_replicas + 1),
                       -share(expert, 1));
    };
    while (room(rank) < 0) {
      const auto dropped = std::ranges::max_element(table_[rank], {}, dispensable);
      holders_[*dropped].erase(std::ranges::find(holders_[*dropped], rank));
      table_[rank].erase(dropped);
    }
  }

  void fill() {
    const auto plenty_of = [&](std::int32_t expert) {
      return plenty(std::min<std::int64_t>(replicas(expert), problem_.min_replicas), -share(expert, 1),
                    expert);
    };
    std::set<plenty> neediest;
    for (const std::int32_t expert : first_integers(holders_.size())) neediest.insert(plenty_of(expert));
    while (!with_room_.empty()) {
      const std::int32_t expert = std::get<2>(neediest.extract(neediest.begin()).value());
      const int rank = best_place(expert);
      const bool repeats = std::ranges::count(holders_[expert], rank) > 0;
      if (repeats && replicas(expert) >= problem_.min_replicas && !neediest.empty()) continue;
      add(expert, rank);
      neediest.insert(plenty_of(expert));
    }
  }

  /// The lightest rank with room that lacks the expert, in a node that lacks it if it is on too few.
  int best_place(std::int32_t expert) const {
    const std::vector<int>& held_by = holders_[expert];
    return std::ranges::min(with_room_, {}, [&](int rank) {
      const auto in_its_node = [&](int holder) { return problem_.node_of[holder] == problem_.node_of[rank]; };
      return std::tuple(std::ranges::count(held_by, rank),
                        replicas(expert) < problem_.min_nodes() && std::ranges::any_of(held_by, in_its_node),
                        loads_[rank]);
    });
  }

  void add(std::int32_t expert, int rank) {
    for (const int holder : holders_[expert]) loads_[holder] -= share(expert, 0) - share(expert, 1);
    loads_[rank] += share(expert, 1);
    holders_[expert].push_back(rank);
    table_[rank].push_back(expert);
    if (room(rank) == 0) std::erase(with_room_, rank);
  }

  const balance_problem& problem_;
  slot_table table_;
  std::vector<std::vector<int>> holders_;  // by expert
  std::vector<double> loads_;              // by rank
  std::vector<int> with_room_;
};

}  // namespace hmoe::detail
