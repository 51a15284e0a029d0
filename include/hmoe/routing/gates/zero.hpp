/// @file
/// The zero gate: the worst skew there is, for tests and benchmarks.
#pragma once

namespace hmoe::gates {

/// Every choice is expert 0, with weight 1 / k. Only the shape of the logits is used, so their pointer may be
/// null.
struct zero {};

}  // namespace hmoe::gates
