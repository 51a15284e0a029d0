/// @file
/// SparseMixer, the gate of Phi-MoE.
#pragma once

namespace hmoe::gates {

/// Makes two choices in turn; k must be 2. In each turn m is the largest logit not yet chosen, and the
/// candidates are the unchosen logits z with `m - z <= 2 * jitter * max(|z|, m)`. A weight is the
/// choice's softmax among the candidates.
///
/// Evaluation takes the best candidate. Training draws one by that softmax, and if it is not the best,
/// multiplies its weight by 0.3333 three times in four. The backward pass leaves that factor out, since
/// SparseMixer estimates the gradient of the draw as well.
struct sparsemixer {
  float jitter = 0.01F;  ///< How far below the best a candidate may be. It must be finite and not negative.
};

}  // namespace hmoe::gates
