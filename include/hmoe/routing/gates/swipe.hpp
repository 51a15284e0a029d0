/// @file
/// FastMoE's SWIPE gate, which balances ranks without dropping.
#pragma once

#include <hmoe/dispatch/placement.hpp>

namespace hmoe::gates {

/// Each rank receives exactly k rows for every real token of its own. In round j, ranks admit j-th choices in
/// global token order up to that budget; the rest fill the ranks with room, in rank order, at their local
/// expert j modulo their number of experts. Weights are the softmax over the final choices, which may repeat.
struct swipe {
  /// The dispatcher's placement; null means `placement::even`. Every rank needs an expert. Replicas are
  /// refused, since the gate could not say which rank receives a row.
  const hmoe::placement* placement = nullptr;
};

}  // namespace hmoe::gates
