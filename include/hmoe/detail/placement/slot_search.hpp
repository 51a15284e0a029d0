// Mends a table and evens it out, by changing one or two slots at a time.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include <hmoe/detail/placement/nearby_changes.hpp>

namespace hmoe::detail {

/// Loads here are over the mean.
class slot_search {
 public:
  static constexpr double any_load = std::numeric_limits<double>::infinity();

  /// If `loaded` lists the experts whose weights each rank has, changes that need fewer new ones are
  /// preferred.
  slot_search(const balance_problem& problem, slot_table start, search_budget budget, slot_table loaded = {})
      : problem_(problem),
        state_(problem, std::move(start)),
        budget_(budget),
        look_(std::max(shortest_look, budget.left / looks_in_budget)),
        loaded_(std::move(loaded)) {
    for (std::vector<std::int32_t>& held : loaded_) std::ranges::sort(held);
  }
  slot_search(const slot_search&) = delete;
  slot_search& operator=(const slot_search&) = delete;

  const slot_table& table() const { return state_.table(); }
  rank_load peaks() const { return state_.peaks(); }

  bool holds_every_expert() const {
    return std::ranges::all_of(first_integers(experts()),
                               [&](std::int32_t expert) { return state_.replicas(expert) > 0; });
  }

  /// Removes the faults of `editable_table`, with the least harm to the loads. False if some stay.
  bool mend() {
    aim_ = {1, any_load};
    std::int64_t faults = 0;
    for (std::int32_t expert = 0; expert < experts(); ++expert) faults += state_.faults(expert);
    // Half is left for evening out. A fault's first remedy is sought whatever it costs.
    const std::int64_t each_fault = budget_.left / (2 * faults + 1);
    budget_.spend(each_fault * faults);
    std::set<std::int32_t> passed_on;
    while (faults > 0) {
      const std::int64_t before = faults;
      for (std::int32_t expert = 0; expert < experts(); ++expert) {
        while (state_.faults(expert) > 0) {
          const std::optional<slot_change> remedy =
              best_remedy(expert, each_fault / 2,
                          [&](const slot_change& change) { return state_.added_faults(change) < 0; });
          if (!remedy) break;
          faults += state_.added_faults(*remedy);
          state_.apply(*remedy);
        }
      }
      if (faults < before)
        passed_on.clear();
      else if (passed_on.size() == longest_chain || !pass_on_a_fault(passed_on, each_fault / 2))
        break;
    }
    return faults == 0;
  }

  /// Lessens what the ranks have above `aim`, until no rank is above `enough`, no change helps, or it has
  /// made `most_changes`.
  void even_out(rank_load aim, rank_load enough, std::int64_t most_changes = INT64_MAX) {
    aim_ = aim;
    std::vector<std::int32_t> order = first_integers(table().size());
    const auto excess_of = [&](int rank) { return excess(state_.loads()[rank]); };
    for (; most_changes > 0 && (peaks().equal > enough.equal || peaks().nearest > enough.nearest);
         --most_changes) {
      nearby_.sort_lightest_first();
      std::ranges::sort(order, {}, [&](int rank) { return std::pair(-excess_of(rank), rank); });
      budget_.spend(std::ssize(order));
      std::optional<slot_change> relief;
      for (const int rank : order) {
        if (relief || excess_of(rank) == 0 || budget_.left <= 0) break;
        relief = best_relief(rank);
      }
      if (!relief) return;
      make(*relief);
    }
  }

  /// Where no single change helps: gives the busiest rank's heaviest expert one more slot, at the least harm,
  /// which later changes may then make up for. False if no slot can be spared.
  bool split_heaviest_expert() {
    nearby_.sort_lightest_first();
    const std::vector<std::int32_t>& held = table()[nearby_.busiest_rank()];
    if (held.empty()) return false;
    const std::int32_t expert =
        std::ranges::max(held, {}, [&](std::int32_t one) { return state_.share(one); });
    choice best;
    nearby_.offer_more_replicas({&expert, 1}, [&](const slot_change& change) {
      const std::pair score(added_excess(change, budget_), 0.0);
      if (score < best.score && state_.added_faults(change) <= 0) best = {change, score};
      return budget_.left > 0;
    });
    if (!best.change) return false;
    nearby_.keep_replicas_of(expert);
    make(*best.change);
    return true;
  }

  /// How many changes those two have made.
  std::int64_t changes() const { return std::ssize(steps_); }

  /// Takes back all but the first `kept` of those.
  void undo_to(std::int64_t kept) {
    for (; changes() > kept; steps_.pop_back()) {
      slot_change back = steps_.back().change;
      std::swap(back.out, back.in);
      state_.apply(back);
    }
  }

  /// Goes back to the first table whose busiest rank was within `slack` of the best.
  void undo_needless_changes(double slack) {
    double best = peaks().equal;
    for (const step& made : steps_) best = std::min(best, made.peak_before);
    undo_to(std::ranges::find_if(steps_, [&](const step& made) { return made.peak_before <= best * slack; }) -
            steps_.begin());
  }

 private:
  /// How much more a plan's loads count than the others, which rest on a guess about the senders.
  static constexpr double weight_of_equal = 16;
  /// What working out a change costs for each replica of its two experts, in comparisons.
  static constexpr std::int64_t replica_cost = 4;
  /// A smaller fall in the squared excess is rounding error.
  static constexpr double least_relief = 1e-13;

  /// Once it has found a change, a look for a better one ends at this share of the budget. In a large table,
  /// thorough looks would use up the budget on a few changes.
  static constexpr std::int64_t looks_in_budget = 2048;
  /// Enough to look at every change of a small table.
  static constexpr std::int64_t shortest_look = 4096;

  /// Chains pass through nodes, and only a few small ones are ever that full.
  static constexpr std::size_t longest_chain = 32;

  struct step {
    slot_change change;
    double peak_before;
  };

  /// The best change so far: the one whose score is lowest.
  struct choice {
    std::optional<slot_change> change{};
    std::pair<double, double> score{any_load, any_load};
  };

  std::int32_t experts() const { return static_cast<std::int32_t>(problem_.loads.size()); }
  void make(const slot_change& change) {
    steps_.push_back({change, peaks().equal});
    state_.apply(change);
  }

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

  /// In nodes with no slot to spare, a remedy may take a chain of changes. This moves a fault to an expert
  /// that has not had it yet. False if it cannot.
  bool pass_on_a_fault(std::set<std::int32_t>& passed_on, std::int64_t effort) {
    for (std::int32_t expert = 0; expert < experts(); ++expert) {
      if (state_.faults(expert) == 0) continue;
      const std::optional<slot_change> found = best_remedy(expert, effort, [&](const slot_change& change) {
        return !passed_on.contains(change.in == expert ? change.out : change.in) &&
               state_.added_faults(change) == 0 &&
               state_.faults_after(change, expert) < state_.faults(expert);
      });
      if (!found) continue;
      passed_on.insert(expert);
      state_.apply(*found);
      return true;
    }
    return false;
  }

  template <class Helps>
  std::optional<slot_change> best_remedy(std::int32_t expert, std::int64_t effort, const Helps& helps) {
    choice best;
    nearby_.sort_lightest_first();
    const auto weigh = [&](const slot_change& change, search_budget& look) {
      const std::pair<double, double> score(added_transfers(change), added_excess(change, look));
      if (score < best.score && helps(change)) best = {change, score};
    };
    nearby_.look_around(state_.crowded_ranks(expert), {&expert, 1}, effort, weigh,
                        [&](std::int64_t /*spent*/) { return best.change.has_value(); });
    return best.change;
  }

  std::optional<slot_change> best_relief(int rank) {
    // So that a change which moves no weights is worth more than one that moves some, but not without limit.
    constexpr double least_price = 0.5;
    choice best;
    const auto weigh = [&](const slot_change& change, search_budget& look) {
      const double added = added_excess(change, look);
      if (added >= -least_relief) return;
      const std::pair score(added / std::max<double>(least_price, added_transfers(change)), added);
      if (score < best.score && state_.added_faults(change) <= 0) best = {change, score};
    };
    const auto may_stop = [&](std::int64_t spent) { return best.change || spent >= budget_.left; };
    budget_.spend(nearby_.look_around({&rank, 1}, table()[rank], look_, weigh, may_stop));
    return best.change;
  }

  const balance_problem& problem_;
  editable_table state_;
  nearby_changes nearby_{problem_, state_};
  search_budget budget_;
  std::int64_t look_;
  slot_table loaded_;
  rank_load aim_;
  std::vector<step> steps_;
};

}  // namespace hmoe::detail
