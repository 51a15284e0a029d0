// The part of a layer that identity experts contribute. It never leaves its rank, so the host computes it.
#pragma once

#include <cstdint>
#include <vector>

#include "replay/run.hpp"

namespace hmoe::replay {

/// Adds each token's identity weight times `x` to `y`, and times `dy` to `dx`.
inline void add_identity_experts(const layer_inputs& layer, batch_results& results) {
  if (!results.identity_weights) return;
  for (std::int64_t i = 0; i < std::ssize(results.y); ++i) {
    const float weight = (*results.identity_weights)[i / layer.hidden];
    if (weight == 0) continue;  // padding may hold anything
    results.y[i] += weight * layer.x[i];
    if (layer.dy) results.dx[i] += weight * (*layer.dy)[i];
  }
}

/// For these tokens; zeros for a layer without `dy`.
inline std::vector<float> identity_weights_gradient(const layer_inputs& layer, share tokens) {
  std::vector<float> gradient(tokens.size);
  for (std::int64_t token = 0; layer.dy && token < tokens.size; ++token) {
    const std::int64_t first = (tokens.first + token) * layer.hidden;
    double sum = 0;
    for (std::int64_t i = first; i < first + layer.hidden; ++i) sum += double{layer.x[i]} * (*layer.dy)[i];
    gradient[token] = static_cast<float>(sum);
  }
  return gradient;
}

}  // namespace hmoe::replay
