// The ranks that are left when some are lost.
#pragma once

#include <vector>

#include <hmoe/detail/values/require.hpp>

namespace hmoe::detail {

/// In rising order. `lost` may be in any order, and repeat a rank.
inline std::vector<int> surviving_ranks(int ranks, const std::vector<int>& lost) {
  std::vector<bool> is_lost(ranks);
  for (const int rank : lost) {
    require_in_range("a lost rank", rank, 0, ranks - 1);
    is_lost[rank] = true;
  }
  std::vector<int> left;
  for (int rank = 0; rank < ranks; ++rank) {
    if (!is_lost[rank]) left.push_back(rank);
  }
  require(!left.empty(), "all ", ranks, " ranks are lost.");
  return left;
}

}  // namespace hmoe::detail
