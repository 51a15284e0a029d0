/// @file
/// The k-top-1 gate of M6.
#pragma once

namespace hmoe::gates {

/// The experts form k equal runs. Choice j is the best of run j, and its weight is its softmax within the
/// run.
struct k_top_1 {};

}  // namespace hmoe::gates
