// Tries every table of a small problem in which no rank holds an expert twice.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include <hmoe/detail/placement/balance_problem.hpp>

namespace hmoe::detail {

/// Branch and bound: the heaviest expert first, on every set of ranks.
class full_search {
 public:
  /// With more slots, the budget ends long before the search does.
  static constexpr std::int64_t most_slots = 48;

  /// Looks for tables whose busiest rank has less than `to_beat`.
  full_search(const balance_problem& problem, double to_beat, search_budget budget)
      : problem_(problem),
        budget_(budget),
        order_(first_integers(problem.loads.size())),
        table_(problem.ranks.size()),
        loads_(problem.ranks.size()),
        to_beat_(to_beat) {
    std::ranges::sort(order_, {},
                      [&](std::int32_t expert) { return std::pair(-problem.loads[expert], expert); });
    place_from(0, problem.slots());
  }

  /// Empty if there was none.
  const slot_table& best() const { return best_; }

 private:
  std::int64_t room(std::size_t rank) const { return problem_.ranks[rank].items - std::ssize(table_[rank]); }

  void place_from(std::int64_t next, std::int64_t free_slots) {
    const std::int64_t experts_left = std::ssize(order_) - next;
    for (std::size_t rank = 0; rank < table_.size(); ++rank) {
      if (room(rank) > experts_left || loads_[rank] >= to_beat_) return;
    }
    if (experts_left == 0) {
      best_ = table_;
      to_beat_ = std::ranges::max(loads_) * (1 - least_gain);
      return;
    }
    const std::int64_t most = std::min(std::ssize(table_), free_slots - (experts_left - 1));
    for (std::int64_t replicas = most; replicas >= 1; --replicas) {
      choose_ranks(next, problem_.loads[order_[next]] / static_cast<double>(replicas), replicas, 0,
                   free_slots - replicas);
    }
  }

  /// Gives the expert `missing` more slots, on ranks from `first` on.
  void choose_ranks(std::int64_t next, double share, std::int64_t missing, std::size_t first,
                    std::int64_t free_slots) {
    if (missing == 0) return place_from(next + 1, free_slots);
    for (std::size_t rank = first; rank + missing <= table_.size() && budget_.spend(1); ++rank) {
      const double before = loads_[rank];
      const bool like_previous = rank > first && before == loads_[rank - 1] && room(rank) == room(rank - 1);
      if (like_previous || room(rank) == 0 || before + share >= to_beat_) continue;
      loads_[rank] += share;
      table_[rank].push_back(order_[next]);
      choose_ranks(next, share, missing - 1, rank + 1, free_slots);
      table_[rank].pop_back();
      loads_[rank] = before;
    }
  }

  const balance_problem& problem_;
  search_budget budget_;
  std::vector<std::int32_t> order_;
  slot_table table_;
  std::vector<double> loads_;
  double to_beat_;
  slot_table best_;
};

}  // namespace hmoe::detail
