// Lists the changes of one or two slots that a search may try, with the lightest ranks first.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include <hmoe/detail/placement/editable_table.hpp>

namespace hmoe::detail {

class nearby_changes {
 public:
  nearby_changes(const balance_problem& problem, const editable_table& state)
      : problem_(problem), state_(state) {}

  /// As of the latest sort.
  int busiest_rank() const { return lightest_first_.back(); }

  /// Or else a search would only take back the slot that the expert has been given.
  void keep_replicas_of(std::int32_t expert) { split_.push_back(expert); }

  void sort_lightest_first() {
    std::ranges::sort(lightest_first_, {},
                      [&](int rank) { return std::pair(state_.loads()[rank].equal, rank); });
  }

  // These three offer changes while `offer` returns true.

  /// Of `held` on `rank` with the experts of other ranks.
  template <class Offer>
  void offer_swaps(int rank, std::span<const std::int32_t> held, const Offer& offer) const {
    for (const int partner : lightest_first_) {
      for (const std::int32_t other : table()[partner]) {
        for (const std::int32_t expert : held) {
          if (partner != rank && other != expert && !offer({rank, expert, other, partner})) return;
        }
      }
    }
  }

  /// In which one of `held` gives up its slot on `rank`.
  template <class Offer>
  void offer_fewer_replicas(int rank, std::span<const std::int32_t> held, const Offer& offer) const {
    for (const std::int32_t expert : held) {
      for (std::int32_t other = 0; other < experts() && can_spare(expert); ++other) {
        if (other != expert && !offer({rank, expert, other})) return;
      }
    }
  }

  /// In which one of `held` gets one more slot.
  template <class Offer>
  void offer_more_replicas(std::span<const std::int32_t> held, const Offer& offer) const {
    for (const int rank : lightest_first_) {
      for (const std::int32_t other : table()[rank]) {
        if (!can_spare(other)) continue;
        for (const std::int32_t expert : held) {
          if (other != expert && !offer({rank, other, expert})) return;
        }
      }
    }
  }

  /// Calls `weigh(change, look)` for the changes that take one of `held` off one of `ranks`, or give it one
  /// more slot. Each kind has `effort` to spend from `look`, and more until `may_stop(spent)`. Gives what was
  /// spent.
  template <class Weigh, class MayStop>
  std::int64_t look_around(std::span<const int> ranks, std::span<const std::int32_t> held,
                           std::int64_t effort, const Weigh& weigh, const MayStop& may_stop) const {
    std::int64_t spent = 0;
    search_budget look{effort};
    const auto offer = [&](const slot_change& change) {
      weigh(change, look);
      return look.left > 0 || !may_stop(spent + effort - look.left);
    };
    const auto next_kind = [&] { spent += effort - std::exchange(look.left, effort); };
    for (const int rank : ranks) {
      offer_swaps(rank, held, offer);
      next_kind();
      offer_fewer_replicas(rank, held, offer);
      next_kind();
    }
    offer_more_replicas(held, offer);
    next_kind();
    return spent;
  }

 private:
  const slot_table& table() const { return state_.table(); }
  std::int32_t experts() const { return static_cast<std::int32_t>(problem_.loads.size()); }
  bool can_spare(std::int32_t expert) const {
    return state_.replicas(expert) > problem_.min_replicas && std::ranges::count(split_, expert) == 0;
  }

  const balance_problem& problem_;
  const editable_table& state_;
  std::vector<std::int32_t> lightest_first_ = first_integers(table().size());
  std::vector<std::int32_t> split_;
};

}  // namespace hmoe::detail
