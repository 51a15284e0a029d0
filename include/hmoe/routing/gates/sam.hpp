/// @file
/// The SAM (switch and mixture) gate. Its loss is `losses::alignment`.
#pragma once

#include <cstdint>

namespace hmoe::gates {

/// Takes the run of experts with the largest sum of probabilities, then its top k. Weights are the
/// probabilities.
struct sam {
  std::int32_t groups = 1;  ///< Equal runs of consecutive experts; usually one per rank.
};

}  // namespace hmoe::gates
