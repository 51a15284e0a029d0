// Chooses the bins of an item's copies while a packing is filled, so that they are apart.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <queue>
#include <utility>
#include <vector>

namespace hmoe::detail {

/// A bin's load and its index.
using loaded_bin = std::pair<double, std::size_t>;
/// The lightest is on top.
using bin_queue = std::priority_queue<loaded_bin, std::vector<loaded_bin>, std::greater<>>;

struct bin_zones {
  std::vector<int> of_bin{};
  std::int32_t apart = 0;  ///< How many of an item's copies should be in different zones.
};

class copy_spreader {
 public:
  explicit copy_spreader(const bin_zones& zones) : zones_(zones) {}

  /// Takes a light bin out of the queue. An item's copies come one after another.
  std::size_t take_bin(std::int32_t item, bin_queue& with_room) {
    if (std::exchange(item_, item) != item) used_.clear();
    const bool is_free = used_.empty() || std::ssize(used_) >= zones_.apart;
    looked_at_.clear();
    for (int suitable = 0; !with_room.empty() && suitable < (is_free ? 1 : candidates); with_room.pop()) {
      looked_at_.push_back(with_room.top());
      suitable += is_free || !in_used_zone(with_room.top().second) ? 1 : 0;
    }
    const auto drawback = [&](const loaded_bin& bin) {
      return is_free ? std::pair(false, 0)
                     : std::pair(in_used_zone(bin.second), shared_[std::minmax(used_.front(), bin.second)]);
    };
    const std::size_t chosen = std::ranges::min(looked_at_, {}, drawback).second;
    for (const loaded_bin& bin : looked_at_) {
      if (bin.second != chosen) with_room.push(bin);
    }
    if (!is_free) ++shared_[std::minmax(used_.front(), chosen)];
    if (std::ssize(used_) < zones_.apart) used_.push_back(chosen);
    return chosen;
  }

 private:
  /// The lightest bin alone would make pairs of bins with the same items, and if one is lost, the other's
  /// load doubles. So of this many, a copy takes the one that shares least with the first copy's.
  static constexpr int candidates = 4;

  bool in_used_zone(std::size_t bin) const {
    return std::ranges::any_of(used_,
                               [&](std::size_t other) { return zones_.of_bin[other] == zones_.of_bin[bin]; });
  }

  const bin_zones& zones_;
  std::vector<loaded_bin> looked_at_;
  std::int32_t item_ = -1;
  std::vector<std::size_t> used_;                              // by that item's copies so far
  std::map<std::pair<std::size_t, std::size_t>, int> shared_;  // items, by pair of bins
};

}  // namespace hmoe::detail
