// Brings every rank's rows down to one level, by copying experts from the busiest ranks to the emptiest.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <optional>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include <hmoe/core/topology.hpp>
#include <hmoe/detail/placement/loads.hpp>

namespace hmoe::detail {

/// The sends of an expert's owner, if every rank that has a copy passes it on.
inline std::int64_t doublings(std::int64_t copies) {
  return static_cast<std::int64_t>(std::bit_width(static_cast<std::uint64_t>(copies)));
}

/// The rows of each slot, when an expert's replicas share them so as to level their ranks.
struct row_shares {
  row_shares(std::span<const double> loads, const placement& where)
      : table(where), of_rank(loads_of_ranks(loads, where)) {
    std::vector<std::vector<replica>> replicas(where.experts());
    for (int rank = 0; rank < where.ranks(); ++rank) {
      for (const std::int32_t expert : where.experts_of(rank)) {
        if (where.replicas_of(expert) > 1) replicas[expert].push_back({rank, std::ssize(of_slot)});
        of_slot.push_back(loads[expert] / where.replicas_of(expert));
      }
    }
    for (int round = 0; round < levelling_rounds; ++round) {
      for (const std::vector<replica>& of_expert : replicas) {
        for (std::size_t i = 0; i < of_expert.size(); ++i)
          level(of_expert[i], of_expert[(i + 1 + round) % of_expert.size()]);
      }
    }
  }

  double busiest() const { return std::ranges::max(of_rank); }
  double mean() const { return std::accumulate(of_rank.begin(), of_rank.end(), 0.0) / table.ranks(); }
  std::int64_t most_slots() const {
    std::int64_t most = 0;
    for (int rank = 0; rank < table.ranks(); ++rank)
      most = std::max(most, std::ssize(table.experts_of(rank)));
    return most;
  }

  const placement& table;
  std::vector<double> of_rank;
  std::vector<double> of_slot;

 private:
  /// They come within a fraction of a percent of the best split.
  static constexpr int levelling_rounds = 32;

  struct replica {
    int rank;
    std::int64_t slot;
  };

  void level(replica one, replica other) {
    const double moved =
        std::clamp((of_rank[one.rank] - of_rank[other.rank]) / 2, -of_slot[other.slot], of_slot[one.slot]);
    of_slot[one.slot] -= moved;
    of_rank[one.rank] -= moved;
    of_slot[other.slot] += moved;
    of_rank[other.rank] += moved;
  }
};

struct shadow_limits {
  std::int64_t received;  ///< By one rank.
  std::int64_t sent;
};

struct shadow_choice {
  double busiest = 0;
  std::int64_t transfers = 0;                       ///< The most that one rank sends, or receives.
  std::set<std::pair<int, std::int32_t>> copies{};  ///< A rank, and the expert that it gains.
};

class shadow_round {
 public:
  shadow_round(const row_shares& start, const topology& nodes, const shadow_limits& limits, double level,
               bool prefers_near)
      : table_(start.table),
        nodes_(nodes),
        limits_(limits),
        level_(level),
        prefers_near_(prefers_near && nodes.nodes() > 1),
        of_rank_(start.of_rank),
        of_slot_(start.of_slot),
        copies_of_slot_(of_slot_.size()),
        received_(of_rank_.size()),
        sent_(of_rank_.size()) {
    for (int rank = 0; rank < table_.ranks(); ++rank) list(rank);
  }

  /// Nothing if the limits stop it.
  std::optional<shadow_choice> run() {
    while (!givers_.empty()) {
      const int giver = givers_.rbegin()->second;
      const std::optional<std::int64_t> slot = fullest_slot(giver);
      if (!slot || takers_.empty()) return std::nullopt;
      const double wanted = std::min(of_rank_[giver] - level_, of_slot_[*slot]);
      pass(giver, *slot, taker_for(giver, wanted), wanted);
    }
    made_.busiest = std::min(level_, std::ranges::max(of_rank_));
    made_.transfers = std::max(std::ranges::max(received_), std::ranges::max(sent_));
    return std::move(made_);
  }

 private:
  /// A rank of the giver's node is taken if it has room for this share of what the emptiest rank would take.
  static constexpr double near_enough = 0.5;
  /// A smaller share of the level is rounding error.
  static constexpr double negligible = 1e-9;

  double room(int rank) const { return level_ - of_rank_[rank]; }
  bool can_take(int rank) const {
    return room(rank) > level_ * negligible && received_[rank] < limits_.received;
  }
  std::int64_t added_sends(std::int64_t slot) const {
    return doublings(copies_of_slot_[slot] + 1) - doublings(copies_of_slot_[slot]);
  }

  void list(int rank) {
    if (-room(rank) > level_ * negligible) givers_.emplace(of_rank_[rank], rank);
    if (can_take(rank)) takers_.emplace(of_rank_[rank], rank);
  }

  /// Of those that the rank may still send.
  std::optional<std::int64_t> fullest_slot(int rank) const {
    std::optional<std::int64_t> fullest;
    for (std::int64_t slot = table_.first_slot(rank); slot < table_.first_slot(rank + 1); ++slot) {
      if (of_slot_[slot] > (fullest ? of_slot_[*fullest] : 0) &&
          sent_[rank] + added_sends(slot) <= limits_.sent)
        fullest = slot;
    }
    return fullest;
  }

  int taker_for(int giver, double rows) const {
    const int emptiest = takers_.begin()->second;
    if (!prefers_near_) return emptiest;
    const int near = std::ranges::max(nodes_.ranks_of(nodes_.node_of(giver)), {},
                                      [&](int rank) { return can_take(rank) ? room(rank) : 0; });
    return can_take(near) && room(near) >= near_enough * std::min(rows, room(emptiest)) ? near : emptiest;
  }

  void pass(int giver, std::int64_t slot, int taker, double rows) {
    givers_.erase({of_rank_[giver], giver});
    takers_.erase({of_rank_[taker], taker});
    const std::int32_t expert = table_.slots()[slot];
    if (std::ranges::count(table_.experts_of(taker), expert) == 0 &&
        made_.copies.emplace(taker, expert).second) {
      ++received_[taker];
      sent_[giver] += added_sends(slot);
      ++copies_of_slot_[slot];
    }
    rows = std::min(rows, room(taker));
    of_slot_[slot] -= rows;
    of_rank_[giver] -= rows;
    of_rank_[taker] += rows;
    list(giver);
    list(taker);
  }

  const placement& table_;
  const topology& nodes_;
  shadow_limits limits_;
  double level_;
  bool prefers_near_;
  std::vector<double> of_rank_;
  std::vector<double> of_slot_;
  std::vector<std::int64_t> copies_of_slot_;
  std::vector<std::int64_t> received_;
  std::vector<std::int64_t> sent_;
  std::set<std::pair<double, int>> givers_;  // by their rows
  std::set<std::pair<double, int>> takers_;
  shadow_choice made_;
};

}  // namespace hmoe::detail
