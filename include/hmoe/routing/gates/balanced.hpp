/// @file
/// The balanced assignment of BASE layers.
#pragma once

#include <cstdint>

namespace hmoe::gates {

/// Gives each real token one expert, and each expert an equal share (within one), with the largest possible
/// sum of logits. The weight is the logit's sigmoid. For at most 4,096 experts. Logits are compared to a step
/// of 2^-30, after a batch of tiny or huge ones is scaled to the usual size. Among ordinary logits, those
/// beyond +-2^20 count as +-2^20. It needs k = 1.
struct balanced {
  /// With a communicator: the most tokens on any rank, the same on all. Every rank gathers all the logits.
  std::int64_t max_tokens = 0;
};

}  // namespace hmoe::gates
