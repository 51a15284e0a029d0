/// @file
/// The Switch Transformer's gate.
#pragma once

namespace hmoe::gates {

/// The best expert, weighted by its probability. It needs k = 1.
struct switch_top_1 {
  /// In training, each logit first moves by a uniform amount of at most this much either way.
  float jitter = 0;
};

}  // namespace hmoe::gates
