// One rank's tokens, at DeepSeek-V3's shape and with uniform routing.
#pragma once

#include <algorithm>
#include <cstdint>
#include <random>
#include <vector>

#include <hmoe/hmoe.hpp>

namespace hmoe::bench {

struct simulated_batch {
  static constexpr int top_k = 8;
  static constexpr std::int64_t hidden = 7168;

  /// Ranks with equal seeds have equal batches. Past 256 ranks, each has one expert.
  simulated_batch(int ranks, std::int64_t token_count, unsigned seed)
      : experts(std::max(ranks, 256)),
        tokens(token_count),
        weights(tokens * top_k, 1.0F / top_k),
        x(tokens * hidden, bfloat16(static_cast<float>(1 << seed % 8))),
        y(x.size(), bfloat16(0.0F)) {
    std::mt19937 random(seed);
    while (std::ssize(ids) < tokens * top_k) {
      const auto expert = static_cast<std::int32_t>(random() % experts);
      if (std::count(ids.end() - std::ssize(ids) % top_k, ids.end(), expert) == 0) ids.push_back(expert);
    }
  }

  routing choices() { return {{ids.data(), tokens, top_k}, {weights.data(), tokens, top_k}}; }
  matrix_view<bfloat16> input() { return {x.data(), tokens, hidden}; }
  matrix_view<bfloat16> output() { return {y.data(), tokens, hidden}; }

  /// The experts change nothing, and the weights sum to 1 with no rounding.
  bool came_back() const { return std::ranges::equal(x, y, {}, &bfloat16::bits, &bfloat16::bits); }

  int experts;
  std::int64_t tokens;
  std::vector<std::int32_t> ids;
  std::vector<float> weights;
  std::vector<bfloat16> x, y;
};

}  // namespace hmoe::bench
