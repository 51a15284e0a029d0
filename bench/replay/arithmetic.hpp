// The layer's matrix products, on the host. Every sum runs in a fixed order, so that a row's bits depend on
// nothing but that row.
#pragma once

#include <cstdint>
#include <vector>

#include <hmoe/core/view.hpp>

#include "replay/case.hpp"

namespace hmoe::replay {

/// `[tokens, experts]`, for these rows of x.
std::vector<float> router_logits(const layer_inputs& layer, matrix_view<const float> x);

/// Adds the router's part to the whole batch's `dx`, and gives the router's gradient.
std::vector<float> router_backward(const layer_inputs& layer, const std::vector<float>& logits_gradient,
                                   std::vector<float>& dx);

/// Overwrites `out` with the expert's results for the rows `x`.
void swiglu_forward(const layer_inputs& layer, std::int64_t expert, matrix_view<const float> x,
                    matrix_view<float> out);

/// Turns `gradient` from that of the expert's results into that of its rows `x`, and appends the gradients of
/// its three matrices to `weight_gradients`.
void swiglu_backward(const layer_inputs& layer, std::int64_t expert, matrix_view<const float> x,
                     matrix_view<float> gradient, swiglu_weights& weight_gradients);

/// A copy on the host of what `dispatch_tokens` delivered.
struct arrived_tokens {
  std::vector<std::int32_t> experts;  ///< Of this rank's slots.
  std::int64_t top_k = 0;
  std::vector<float> rows;
  std::vector<std::int32_t> slots;
  std::vector<float> weights;
};

/// For each row, the weighted sum of the results of the experts that it chose here.
std::vector<float> weighted_swiglu_forward(const layer_inputs& layer, const arrived_tokens& tokens);

struct token_gradients {
  std::vector<float> rows, weights;
};

/// From the gradient of those sums. It appends to `weight_gradients` for each slot in turn.
token_gradients weighted_swiglu_backward(const layer_inputs& layer, const arrived_tokens& tokens,
                                         const std::vector<float>& sums_gradient,
                                         swiglu_weights& weight_gradients);

}  // namespace hmoe::replay
