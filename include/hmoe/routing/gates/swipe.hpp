/// @file
/// FastMoE's SWIPE gate, which balances ranks without dropping.
#pragma once

namespace hmoe::gates {

/// Each rank receives exactly k rows for every real token of its own. In round j, ranks admit j-th choices in
/// global token order up to that budget; the rest fill the ranks with room, in rank order, at their local
/// expert j modulo their number of experts. Weights are the softmax over the final choices, which may repeat.
/// Experts are placed as by `placement::even`, and every rank needs one.
struct swipe {};

}  // namespace hmoe::gates
