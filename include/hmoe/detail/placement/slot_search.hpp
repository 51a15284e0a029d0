// Mends a table and evens it out, by changing one or two slots at a time.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <utility>
#include <vector>

#include <hmoe/detail/placement/editable_table.hpp>

namespace hmoe::detail {

/// Loads here are over the mean.
class slot_search {
 public:
  static constexpr double any_load = std::numeric_limits<double>::infinity();

  /// If `loaded` lists the experts whose weights each rank has, changes that need fewer new ones are
  /// preferred.
  slot_search(const balance_problem& problem, slot_table start, search_budget budget, slot_table loaded = {})
      : problem_(problem), state_(problem, std::move(start)), budget_(budget), loaded_(std::move(loaded)) {
    for (std::vector<std::int32_t>& held : loaded_) std::ranges::sort(held);
  }

  const slot_table& table() const { return state_.table(); }
  rank_load peaks() const { return state_.peaks(); }

  /// Removes the faults of `editable_table`, with the least harm to the loads. False if some stay.
  bool mend() {
    aim_ = {1, any_load};
    std::int64_t faults = 0;
    for (std::int32_t expert = 0; expert < experts(); ++expert) faults += state_.faults(expert);
    // Half is left for evening out. A fault's first remedy is sought whatever it costs.
    const std::int64_t each_fault = budget_.left / (2 * faults + 1);
    budget_.spend(each_fault * faults);
    for (std::int64_t before = faults + 1; 0 < faults && faults < before;) {
      before = faults;
      for (std::int32_t expert = 0; expert < experts(); ++expert) {
        while (state_.faults(expert) > 0) {
          const std::optional<slot_change> remedy = best_remedy(expert, {each_fault});
          if (!remedy) break;
          faults += state_.added_faults(*remedy);
          state_.apply(*remedy);
        }
      }
    }
    return faults == 0;
  }

  /// Lessens what the ranks have above `aim`, until no rank is above `enough` or no change helps.
  void even_out(rank_load aim, rank_load enough) {
    aim_ = aim;
    std::vector<std::int32_t> order = first_integers(table().size());
    const auto excess_of = [&](int rank) { return excess(state_.loads()[rank]); };
    while (peaks().equal > enough.equal || peaks().nearest > enough.nearest) {
      std::ranges::sort(order, {}, [&](int rank) { return std::pair(-excess_of(rank), rank); });
      budget_.spend(std::ssize(order));
      std::optional<slot_change> relief;
      for (const int rank : order) {
        if (relief || excess_of(rank) == 0 || budget_.left <= 0) break;
        relief = best_relief(rank);
      }
      if (!relief) return;
      state_.apply(*relief);
    }
  }

 private:
  /// How much more a plan's loads count than the others, which rest on a guess about the senders.
  static constexpr double weight_of_equal = 16;
  /// What working out a change costs for each replica of its two experts, in comparisons.
  static constexpr std::int64_t replica_cost = 4;
  /// A smaller fall in the squared excess is rounding error.
  static constexpr double least_relief = 1e-13;

  /// The best change so far: the one whose score is lowest.
  struct choice {
    std::optional<slot_change> change{};
    std::pair<double, double> score{any_load, any_load};
  };

  std::int32_t experts() const { return static_cast<std::int32_t>(problem_.loads.size()); }
  bool can_spare(std::int32_t expert) const { return state_.replicas(expert) > problem_.min_replicas; }

  double excess(load_sums sums) const {
    const rank_load load = aim_.nearest == any_load ? rank_load{sums.equal, 0} : sums.load();
    const double equal = std::max(0.0, load.equal - aim_.equal);
    const double nearest = std::max(0.0, load.nearest - aim_.nearest);
    return weight_of_equal * equal * equal + nearest * nearest;
  }

  double added_excess(const slot_change& change, search_budget& budget) {
    double added = 0;
    const auto add = [&](load_sums load, load_sums shift) { added += excess(load + shift) - excess(load); };
    const std::int64_t replicas = state_.replicas(change.out) + state_.replicas(change.in);
    if (change.swaps() && (aim_.nearest == any_load || replicas == 2)) {
      // No share changes, so only two ranks do.
      const double moved = state_.share(change.in) - state_.share(change.out);
      add(state_.loads()[change.rank], {moved, moved});
      add(state_.loads()[change.partner], {-moved, -moved});
      budget.spend(1);
    } else {
      state_.for_each_shift(change, add);
      budget.spend(replicas * replica_cost);
    }
    return added;
  }

  /// How many more experts' weights would have to travel.
  int added_transfers(const slot_change& change) const {
    if (loaded_.empty()) return 0;
    const auto added = [&](int rank, std::int32_t out, std::int32_t in) {
      return int{std::ranges::binary_search(loaded_[rank], out)} -
             int{std::ranges::binary_search(loaded_[rank], in)};
    };
    return added(change.rank, change.out, change.in) +
           (change.swaps() ? added(change.partner, change.in, change.out) : 0);
  }

  /// Offers the changes that take `expert` off `rank` or give it one more slot, while `offer` returns true.
  template <class Offer>
  void offer_changes(std::int32_t expert, const std::vector<int>& ranks, const Offer& offer) const {
    for (const int rank : ranks) {
      // From the next rank on, so that a search which is cut short does not always burden the first ranks.
      for (int step = 1; step < std::ssize(table()); ++step) {
        const int partner = (rank + step) % static_cast<int>(table().size());
        for (const std::int32_t other : table()[partner]) {
          if (other != expert && !offer({rank, expert, other, partner})) return;
        }
      }
      for (std::int32_t other = 0; other < experts() && can_spare(expert); ++other) {
        if (other != expert && !offer({rank, expert, other})) return;
      }
    }
    for (int rank = 0; rank < std::ssize(table()); ++rank) {
      for (const std::int32_t other : table()[rank]) {
        if (other != expert && can_spare(other) && !offer({rank, other, expert})) return;
      }
    }
  }

  std::optional<slot_change> best_remedy(std::int32_t expert, search_budget budget) {
    choice best;
    offer_changes(expert, state_.crowded_ranks(expert), [&](const slot_change& change) {
      const std::pair<double, double> score(added_transfers(change), added_excess(change, budget));
      if (score < best.score && state_.added_faults(change) < 0) best = {change, score};
      return budget.left > 0 || !best.change;
    });
    return best.change;
  }

  std::optional<slot_change> best_relief(int rank) {
    // So that a change which moves no weights is worth more than one that moves some, but not without limit.
    constexpr double least_price = 0.5;
    choice best;
    const std::vector<int> only{rank};
    for (const std::int32_t expert : table()[rank]) {
      offer_changes(expert, only, [&](const slot_change& change) {
        const double added = added_excess(change, budget_);
        if (added < -least_relief) {
          const std::pair score(added / std::max<double>(least_price, added_transfers(change)), added);
          if (score < best.score && state_.added_faults(change) <= 0) best = {change, score};
        }
        return budget_.left > 0;
      });
    }
    return best.change;
  }

  const balance_problem& problem_;
  editable_table state_;
  search_budget budget_;
  slot_table loaded_;
  rank_load aim_;
};

}  // namespace hmoe::detail
