// The logits that the benchmarks route, and the choices that come out.
#pragma once

#include <cstdint>
#include <numeric>
#include <string>
#include <vector>

#include <hmoe/routing/routing.hpp>

#include "common/buffer.hpp"
#include "common/integers.hpp"
#include "common/text.hpp"

namespace hmoe::bench {

struct gate_shape {
  std::int64_t tokens;
  std::int64_t experts;
  std::int64_t k;

  std::string name() const { return text(tokens, "x", experts, "/top", k); }
};

/// Bell-shaped, and skewed towards the first experts. All the arithmetic is exact, so that
/// balanced_vs_scipy.py can make the same numbers.
inline std::vector<float> skewed_logits(const gate_shape& shape, std::uint64_t seed = 0) {
  std::vector<float> logits(shape.tokens * shape.experts);
  for (std::int64_t i = 0; i < std::ssize(logits); ++i) {
    const std::uint64_t bits = mix(seed, i);
    std::int64_t sum = (1 << 16) / (1 + i % shape.experts) - (1 << 17);
    for (int shift = 0; shift < 64; shift += 16) sum += static_cast<std::int64_t>((bits >> shift) & 0xffff);
    logits[i] = static_cast<float>(sum) * 0x1p-15F;
  }
  return logits;
}

/// On the host, token by token.
struct chosen_experts {
  std::vector<std::int32_t> ids;
  std::vector<float> weights;

  bool operator==(const chosen_experts&) const = default;
};

/// In the executor's memory.
template <class Executor>
class gate_batch {
 public:
  gate_batch(const Executor& where, const gate_shape& size)
      : exec(where),
        shape(size),
        logits_(exec, skewed_logits(shape)),
        noise_logits_(exec, skewed_logits(shape, 1)),
        bias_(exec, small_bias(shape.experts)),
        weights_(exec, shape.tokens * shape.k),
        ids_(exec, shape.tokens * shape.k),
        token_ids_(exec, rising(shape.tokens)) {}

  routing choices() const { return {ids_.matrix(shape.k), weights_.matrix(shape.k)}; }
  chosen_experts chosen() const { return {download(exec, ids_.view()), download(exec, weights_.view())}; }

  /// In training, with the arrays that the gate needs. A sigmoid gate gets a bias, as its models have.
  template <class Gate>
  void route_with(Gate gate) const {
    if constexpr (std::same_as<Gate, gates::top_k>) {
      if (gate.score == score_function::sigmoid) gate.bias = bias_.view();
    } else if constexpr (std::same_as<Gate, gates::noisy_top_k>) {
      gate.noise_logits = noise_logits_.matrix(shape.experts);
    } else if constexpr (std::same_as<Gate, gates::hash>) {
      gate.token_ids = token_ids_.view();
    }
    route(exec, gate, logits_.matrix(shape.experts), choices(), {.training = true});
  }

  Executor exec;
  gate_shape shape;

 private:
  static std::vector<float> small_bias(std::int64_t experts) {
    std::vector<float> bias = skewed_logits({1, experts, 1}, 2);
    for (float& value : bias) value /= 64;  // enough to change some choices, and not to decide them all
    return bias;
  }
  static std::vector<std::int64_t> rising(std::int64_t size) {
    std::vector<std::int64_t> values(size);
    std::iota(values.begin(), values.end(), 0);
    return values;
  }

  buffer<float> logits_, noise_logits_, bias_, weights_;
  buffer<std::int32_t> ids_;
  buffer<std::int64_t> token_ids_;
};

}  // namespace hmoe::bench
