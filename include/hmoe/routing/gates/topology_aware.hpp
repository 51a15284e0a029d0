/// @file
/// FasterMoE's gate, which keeps most tokens on their node.
#pragma once

#include <cstdint>

#include <hmoe/core/view.hpp>
#include <hmoe/dispatch/placement.hpp>

namespace hmoe::gates {

/// Needs k = 2. The top 2, weighted by their softmax, while fewer than `floor(share * real tokens)` of this
/// rank's first choices are off its node. Otherwise each token takes its two best on-node experts, and that
/// many off-node first choices, those with the largest logits, replace their tokens' second.
struct topology_aware {
  double share = 0.14;  ///< From 0 to 1, taken as the decimal that was written.
  /// Optional, `[experts]`: not 0 for those on this node; if fewer than two are, the lowest other ids count
  /// too. By default they follow from the communicator's topology and `placement`; with an executor
  /// alone, all are.
  vector_view<const std::int32_t> on_node{};
  /// The dispatcher's placement; null means `placement::even`. An expert is on each node that has a replica.
  const hmoe::placement* placement = nullptr;
};

}  // namespace hmoe::gates
