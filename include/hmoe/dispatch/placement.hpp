/// @file
/// Which experts each rank holds.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include <hmoe/core/limits.hpp>
#include <hmoe/detail/values/integer_math.hpp>
#include <hmoe/detail/values/require.hpp>

namespace hmoe {

/// A table of slots, in rank order. Each slot holds one expert; an expert in several slots has replicas.
class placement {
 public:
  /// `experts_of_rank[r]` lists the expert in each of rank r's slots. Every expert needs a slot; a rank needs
  /// none. It throws `errc::invalid_argument` for any other table.
  placement(std::int64_t experts, const std::vector<std::vector<std::int32_t>>& experts_of_rank) {
    detail::require_in_range("experts", experts, 1, limits::experts);
    detail::require_in_range("the number of ranks", std::ssize(experts_of_rank), 1, limits::ranks);
    replicas_.resize(experts);
    for (const std::vector<std::int32_t>& held : experts_of_rank) {
      detail::require_in_range("the number of slots", std::ssize(slots_) + std::ssize(held), 0,
                               limits::experts);
      for (const std::int32_t expert : held) {
        detail::require(0 <= expert && expert < experts, "the placement puts expert ", expert, " on rank ",
                        ranks(), ", but the ids run from 0 to ", experts - 1, ".");
        ++replicas_[expert];
        slots_.push_back(expert);
      }
      first_slots_.push_back(static_cast<std::int32_t>(slots_.size()));
    }
    for (std::int64_t expert = 0; expert < experts; ++expert) {
      detail::require(replicas_[expert] > 0, "the placement gives expert ", expert, " no slot.");
    }
  }

  /// The default: consecutive, near-equal runs of experts, the longer runs first.
  static placement even(std::int64_t experts, int ranks) {
    detail::require_in_range("experts", experts, 1, limits::experts);
    detail::require_in_range("the number of ranks", ranks, 1, limits::ranks);
    std::vector<std::vector<std::int32_t>> table(ranks);
    std::int32_t expert = 0;
    for (int rank = 0; rank < ranks; ++rank) {
      while (expert < detail::run_start(experts, ranks, rank + 1)) table[rank].push_back(expert++);
    }
    return {experts, table};
  }

  /// The number of experts.
  std::int32_t experts() const { return static_cast<std::int32_t>(live().replicas_.size()); }
  /// The number of ranks.
  int ranks() const { return static_cast<int>(live().first_slots_.size()) - 1; }
  /// The expert of each slot, in rank order.
  std::span<const std::int32_t> slots() const { return live().slots_; }
  /// Where the rank's slots start in `slots()`.
  std::int32_t first_slot(int rank) const { return live().first_slots_.at(rank); }
  /// The expert of each of the rank's slots.
  std::span<const std::int32_t> experts_of(int rank) const {
    return slots().subspan(first_slot(rank), first_slot(rank + 1) - first_slot(rank));
  }
  /// How many slots hold the expert.
  std::int32_t replicas_of(std::int32_t expert) const { return live().replicas_.at(expert); }

  /// Whether every rank has the same experts in the same slots.
  friend bool operator==(const placement&, const placement&) = default;

 private:
  const placement& live() const {
    detail::require(!first_slots_.empty(), "this placement was moved from.");
    return *this;
  }

  std::vector<std::int32_t> slots_;
  std::vector<std::int32_t> first_slots_{0};
  std::vector<std::int32_t> replicas_;
};

}  // namespace hmoe
