/// @file
/// The noisy top-k gate of Shazeer et al. Its loss is `losses::importance_and_load`.
#pragma once

#include <hmoe/core/view.hpp>

namespace hmoe::gates {

/// The top k of `logits + spread * N(0, 1)`, weighted by their softmax, where `spread` is
/// `softplus(noise_logits) + 0.01`. Evaluation adds no noise, and needs no noise logits. In training, a NaN
/// among them counts as a NaN logit.
struct noisy_top_k {
  matrix_view<const float> noise_logits{};  ///< `[tokens, experts]`: what sets each logit's spread.
  /// Optional, `[tokens, experts]`: the noise logits' gradient, written or added to like the logits'.
  matrix_view<float> noise_gradient{};
};

}  // namespace hmoe::gates
