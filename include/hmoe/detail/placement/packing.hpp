// Packs weighted items into bins that each hold a fixed number, so that the heaviest bin is light.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include <hmoe/detail/placement/copy_spreader.hpp>

namespace hmoe::detail {

/// Searches count comparisons rather than time, so that every rank stops at the same point.
struct search_budget {
  std::int64_t left;

  bool spend(std::int64_t comparisons) { return (left -= comparisons) >= 0; }
};

/// A smaller relative gain is rounding error, and chasing it could go round in circles.
inline constexpr double least_gain = 1e-9;

struct bin_shape {
  std::int64_t items = 0;  ///< Exactly this many go in.
  double workers = 1;      ///< The bin's load is its items' weight divided by this.
};

class packing {
 public:
  /// Heaviest item first, each into the lightest bin with room. An item is an index into `weights`, and may
  /// repeat. As far as there is room, its first `zones.apart` copies go to bins of different zones.
  packing(std::vector<double> weights, std::vector<std::int32_t> items, std::span<const bin_shape> shapes,
          const bin_zones& zones = {})
      : weights_(std::move(weights)), bins_(shapes.size()) {
    std::ranges::sort(items, {}, [&](std::int32_t item) { return std::pair(-weights_[item], item); });
    bin_queue with_room;
    for (std::size_t index = 0; index < shapes.size(); ++index) {
      bins_[index].workers = shapes[index].workers;
      if (shapes[index].items > 0) with_room.emplace(0, index);
    }
    copy_spreader spreader(zones);
    for (const std::int32_t item : items) {
      const std::size_t index = spreader.take_bin(item, with_room);
      bin& lightest = bins_[index];
      lightest.items.push_back(item);
      lightest.weight += weights_[item];
      if (std::ssize(lightest.items) < shapes[index].items) with_room.emplace(lightest.load(), index);
    }
  }

  /// With these items in each bin.
  packing(std::vector<double> weights, const std::vector<std::vector<std::int32_t>>& items_of_bin,
          std::span<const bin_shape> shapes)
      : weights_(std::move(weights)) {
    for (std::size_t index = 0; index < shapes.size(); ++index) {
      bin& made = bins_.emplace_back(bin{.items = items_of_bin[index], .workers = shapes[index].workers});
      for (const std::int32_t item : made.items) made.weight += weights_[item];
    }
  }

  /// Swaps items out of the heaviest bin for as long as that lightens it, and its load is above `enough`.
  void improve(search_budget& budget, double enough = 0) {
    while (peak() > enough && swap_from(bins_[heaviest()], budget)) {
    }
  }

  std::size_t heaviest() const { return std::ranges::max_element(bins_, {}, &bin::load) - bins_.begin(); }
  double peak() const { return bins_[heaviest()].load(); }
  const std::vector<std::int32_t>& items_of(std::size_t index) const { return bins_[index].items; }

 private:
  struct bin {
    std::vector<std::int32_t> items;
    double weight = 0;
    double workers = 1;

    double load() const { return weight / workers; }
  };

  /// Makes the swap that leaves the heavier of its two bins lightest. False if none helps.
  bool swap_from(bin& heavy, search_budget& budget) {
    double best = heavy.load() * (1 - least_gain);
    bin* partner = nullptr;
    std::int32_t* given = nullptr;
    std::int32_t* taken = nullptr;
    for (bin& other : bins_) {
      const double if_even = (heavy.weight + other.weight) / (heavy.workers + other.workers);
      const bool promising = &other != &heavy && if_even < best;
      if (!budget.spend(1 + (promising ? std::ssize(heavy.items) * std::ssize(other.items) : 0))) break;
      if (!promising) continue;
      for (std::int32_t& out : heavy.items) {
        for (std::int32_t& in : other.items) {
          const double moved = weights_[out] - weights_[in];
          const double after =
              std::max((heavy.weight - moved) / heavy.workers, (other.weight + moved) / other.workers);
          if (after >= best) continue;
          best = after;
          partner = &other;
          given = &out;
          taken = &in;
        }
      }
    }
    if (partner == nullptr) return false;
    const double moved = weights_[*given] - weights_[*taken];
    heavy.weight -= moved;
    partner->weight += moved;
    std::swap(*given, *taken);
    return true;
  }

  std::vector<double> weights_;
  std::vector<bin> bins_;
};

inline std::vector<std::int32_t> first_integers(std::size_t count) {
  std::vector<std::int32_t> integers(count);
  std::iota(integers.begin(), integers.end(), 0);
  return integers;
}

}  // namespace hmoe::detail
