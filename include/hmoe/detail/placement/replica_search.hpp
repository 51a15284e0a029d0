// Chooses how many slots each expert gets, and on which ranks.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <queue>
#include <utility>
#include <vector>

#include <hmoe/detail/placement/balance_problem.hpp>

namespace hmoe::detail {

/// Real loads change by more than this from one step to the next.
inline constexpr double close_enough = 1.001;

/// Starts from EPLB's answer, and keeps only changes that lighten the busiest rank. So with no budget it
/// gives EPLB's. It starts the replicas of `min_replicas` apart, but then heeds loads alone: an expert's
/// slots may share a rank.
class replica_search {
 public:
  replica_search(const balance_problem& problem, search_budget budget)
      : loads_(problem.loads),
        ranks_(problem.ranks),
        least_(problem.min_replicas),
        zones_(zones_of(problem)),
        budget_(budget),
        replicas_(greedy_replicas(problem.slots())),
        best_(pack()) {
    const double mean = problem.mean();
    while (best_.peak() > mean * close_enough && move_a_replica()) {
    }
  }

  slot_table best() const {
    slot_table table(ranks_.size());
    for (std::size_t rank = 0; rank < table.size(); ++rank) table[rank] = best_.items_of(rank);
    return table;
  }

 private:
  /// How many of the likeliest experts are tried as the giver or the taker of a slot.
  static constexpr std::size_t candidates = 4;
  /// What sorting and packing cost per slot, in comparisons.
  static constexpr std::int64_t packing_cost = 32;

  static bin_zones zones_of(const balance_problem& problem) {
    if (problem.min_replicas == 1) return {};
    if (problem.min_nodes() > 1) return {problem.node_of, problem.min_nodes()};
    return {first_integers(problem.ranks.size()), problem.min_replicas};
  }

  /// The least for each, then each spare slot to the expert with the most load per slot.
  std::vector<std::int32_t> greedy_replicas(std::int64_t slots) const {
    std::vector<std::int32_t> replicas(loads_.size(), least_);
    std::priority_queue<std::pair<double, std::int32_t>> neediest;  // negated ids: the lowest wins a tie
    for (const std::int32_t expert : first_integers(loads_.size()))
      neediest.emplace(loads_[expert] / least_, -expert);
    for (std::int64_t spare = slots - least_ * std::ssize(loads_); spare > 0; --spare) {
      const std::int32_t expert = -neediest.top().second;
      neediest.pop();
      neediest.emplace(loads_[expert] / ++replicas[expert], -expert);
    }
    return replicas;
  }

  packing pack() {
    std::vector<double> shares;
    std::vector<std::int32_t> slots;
    for (const std::int32_t expert : first_integers(loads_.size())) {
      shares.push_back(loads_[expert] / replicas_[expert]);
      slots.insert(slots.end(), replicas_[expert], expert);
    }
    budget_.spend(std::ssize(slots) * packing_cost);
    packing packed(std::move(shares), std::move(slots), ranks_, zones_);
    packed.improve(budget_);
    return packed;
  }

  /// The first few of `experts` in rising order of `key`, without repeats.
  template <class Key>
  static std::vector<std::int32_t> likeliest(std::vector<std::int32_t> experts, const Key& key) {
    std::ranges::sort(experts, {}, [&](std::int32_t expert) { return std::pair(key(expert), expert); });
    experts.erase(std::unique(experts.begin(), experts.end()), experts.end());
    experts.resize(std::min(experts.size(), candidates));
    return experts;
  }

  /// Passes one slot from an expert to another. False if no such move helps.
  bool move_a_replica() {
    const auto share = [&](std::int32_t expert) { return loads_[expert] / replicas_[expert]; };
    const auto heavy_first = [&](std::int32_t expert) { return -share(expert); };
    const auto share_with_one_less = [&](std::int32_t expert) {
      return loads_[expert] / (replicas_[expert] - 1);
    };
    const std::vector<std::int32_t> everyone = first_integers(loads_.size());
    std::vector<std::int32_t> replicated = everyone;
    std::erase_if(replicated, [&](std::int32_t expert) { return replicas_[expert] == least_; });

    // Splitting an expert of the busiest rank lightens it. So does splitting a cold one, since every slot
    // must hold something, and the hottest experts need the lightest neighbours.
    std::vector<std::int32_t> takers = likeliest(best_.items_of(best_.heaviest()), heavy_first);
    for (const std::int32_t cold : likeliest(everyone, share)) takers.push_back(cold);
    for (const std::int32_t giver : likeliest(replicated, share_with_one_less)) {
      for (const std::int32_t taker : takers) {
        if (budget_.left <= 0) return false;
        if (giver != taker && try_move(giver, taker)) return true;
      }
    }
    return false;
  }

  bool try_move(std::int32_t giver, std::int32_t taker) {
    --replicas_[giver];
    ++replicas_[taker];
    packing tried = pack();
    if (tried.peak() < best_.peak() * (1 - least_gain)) {
      best_ = std::move(tried);
      return true;
    }
    ++replicas_[giver];
    --replicas_[taker];
    return false;
  }

  const std::vector<double>& loads_;
  const std::vector<bin_shape>& ranks_;
  std::int32_t least_;
  bin_zones zones_;
  search_budget budget_;
  std::vector<std::int32_t> replicas_;
  packing best_;
};

}  // namespace hmoe::detail
