// What the tests of single features share: a random layer with plain options, and values that round.
#pragma once

#include "support/layer_checks.hpp"
#include "support/scale_rows.hpp"

namespace hmoe::test {

inline layer_case plain_case(std::uint64_t seed, int ranks = 0) {
  layer_case layer = random_layer(seed, ranks);
  layer.options.weighting = weighting::output;
  layer.options.row_alignment = 1;
  layer.options.rows_per_expert = layer.options.max_inbox_rows = 0;
  return layer;
}

/// NaN equals nothing, so tests compare a stand-in.
inline std::vector<float> nan_as(float stand_in, std::vector<float> values) {
  std::ranges::replace_if(values, [](float value) { return std::isnan(value); }, stand_in);
  return values;
}

/// In (-1, 1), with all of a float's bits in use.
inline float noise(std::uint64_t what, std::int64_t row, std::int64_t column) {
  const auto bits = static_cast<std::int32_t>(detail::mix(detail::mix(what, row), column));
  return static_cast<float>(bits) * 0x1p-31F;
}

/// Experts that multiply by a power of two of their own, which is exact in every type.
inline float expert_factor(int expert) {
  return expert % 2 == 0 ? 2.0F : -static_cast<float>(1 << expert % 3);
}

/// Runs on the executor, with no host in the loop.
class scaling_experts {
 public:
  scaling_experts(const executor& exec, std::span<const std::int32_t> experts)
      : exec_(exec), factors_(exec, tabulate<float>(1, std::ssize(experts), [&](int, int slot) {
                                return expert_factor(experts[slot]);
                              })) {}

  void operator()(const plan& made, const detail::any_view& input, const detail::any_view& output) const {
    scale_rows(exec_, made.offsets(), factors_.data(), input, output);
  }

 private:
  executor exec_;
  array<float> factors_;
};

/// The layer's output with those experts, for a token's value `x(column)`.
template <class Value>
auto scaled_output(const layer_case& layer, int rank, const Value& x) {
  return [&layer, rank, x](int token, int column) {
    float sum = 0;
    for (int j = 0; j < layer.k(); ++j) {
      const int expert = layer.id(rank, token, j);
      if (expert != no_expert) sum += layer.weight(rank, token, j) * expert_factor(expert) * x(token, column);
    }
    return sum;
  };
}

}  // namespace hmoe::test
