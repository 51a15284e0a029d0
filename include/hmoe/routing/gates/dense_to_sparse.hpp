/// @file
/// The dense-to-sparse gate, which uses fewer experts as its temperature falls.
#pragma once

namespace hmoe::gates {

/// Weights are the softmax of `(logits + Gumbel noise) / temperature`, with noise only in training. A token
/// keeps the experts whose weight is above `threshold`, at most k. One with a NaN logit always keeps its
/// best, whose weight shows the NaN.
struct dense_to_sparse {
  float temperature = 1;     ///< Finite and above 0. Lower it as training goes on.
  float threshold = 0.001F;  ///< From 0 to 1: an expert is dropped unless its weight is above this.
};

}  // namespace hmoe::gates
