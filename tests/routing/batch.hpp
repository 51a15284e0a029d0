// Seeded batches of logits, on the host and staged for an executor.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <random>
#include <vector>

#include <hmoe/detail/routing/draws.hpp>
#include <hmoe/host/routing.hpp>
#if HMOE_TEST_CUDA
#include <hmoe/cuda/routing.cuh>
#endif

#include "routing/oracle.hpp"
#include "support/device.hpp"
#include "support/errors.hpp"

namespace hmoe::test {

using oracle::indices;
using oracle::reals;

inline std::vector<float> normals(std::int64_t count, unsigned seed, float spread = 1) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal(0, spread);
  std::vector<float> values(count);
  for (float& value : values) value = normal(random);
  return values;
}

inline reals widened(const std::vector<float>& values) { return {values.begin(), values.end()}; }

struct sample {
  std::int64_t tokens;
  std::int64_t experts;
  std::int64_t k;
  std::vector<float> logits;
  indices mask = indices(tokens, 1);
  route_options options{};

  /// Skewed towards the first experts, with every seventh token padding.
  static sample random(std::int64_t tokens, std::int64_t experts, std::int64_t k, unsigned seed = 1) {
    sample made{tokens, experts, k, normals(tokens * experts, seed)};
    for (std::int64_t i = 0; i < tokens * experts; ++i)
      made.logits[i] += 1.5F / static_cast<float>(1 + i % experts);
    for (std::int64_t token = 3; token < tokens; token += 7) made.mask[token] = 0;
    return made;
  }

  sample in_training() const {
    sample copy = *this;
    copy.options = {.training = true, .seed = 11, .step = 5};
    return copy;
  }

  sample slice(std::int64_t first, std::int64_t count) const {
    sample cut{count,
               experts,
               k,
               {logits.begin() + first * experts, logits.begin() + (first + count) * experts},
               {mask.begin() + first, mask.begin() + first + count},
               options};
    cut.options.first_token = first;
    return cut;
  }

  std::int64_t real_tokens() const { return std::ranges::count(mask, 1); }
  reals row(std::int64_t token) const {
    return {logits.begin() + token * experts, logits.begin() + (token + 1) * experts};
  }
  detail::token_draws draws(std::int64_t token) const {
    return {options.seed, options.step, static_cast<std::uint64_t>(token)};
  }
};

using token_rule = std::function<oracle::choices(std::int64_t token, const reals& logits)>;

/// All tokens' choices under the rule, at these logits.
inline oracle::choices expected_choices(const sample& data, const reals& logits, const token_rule& rule) {
  oracle::choices all;
  for (std::int64_t token = 0; token < data.tokens; ++token) {
    const oracle::choices own = data.mask[token] != 0
                                    ? rule(token, oracle::part(logits, token * data.experts, data.experts))
                                    : oracle::choices{indices(data.k, no_expert), reals(data.k)};
    all.ids.insert(all.ids.end(), own.ids.begin(), own.ids.end());
    all.weights.insert(all.weights.end(), own.weights.begin(), own.weights.end());
  }
  return all;
}

inline testing::AssertionResult all_close(const std::vector<float>& got, const reals& expected,
                                          double tolerance = 1e-5) {
  if (got.size() != expected.size())
    return testing::AssertionFailure() << got.size() << " values, not " << expected.size();
  for (std::size_t i = 0; i < got.size(); ++i) {
    if (std::isnan(got[i]) && std::isnan(expected[i])) continue;
    if (!(std::abs(got[i] - expected[i]) <= tolerance * (0.1 + std::abs(expected[i])))) {
      return testing::AssertionFailure() << "value " << i << " is " << got[i] << ", not " << expected[i];
    }
  }
  return testing::AssertionSuccess();
}

/// A sample in an executor's memory, with room for the results.
struct staged {
  staged(const executor& where, const sample& data)
      : exec(where),
        logit_values(exec, data.logits),
        mask(exec, data.mask),
        ids(exec, indices(data.tokens * data.k, 77)),
        weights(exec, data.tokens * data.k),
        gradient(exec, std::vector<float>(data.logits.size(), 1)),
        scalar(exec, 1),
        logits(logit_values.matrix(data.experts)),
        choices{ids.matrix(data.k), weights.matrix(data.k)},
        options(data.options) {
    options.mask = mask.view();
  }
  explicit staged(const sample& data) : staged(make_executor(), data) {}

  template <class Gate>
  const staged& run(const Gate& gate) const {
    route(exec, gate, logits, choices, options);
    return *this;
  }

  template <class Loss>
  float loss(const Loss& which) const {
    compute_loss(exec, which, logits, choices, scalar.data(), options);
    return scalar.read()[0];
  }

  matrix_view<float> logits_gradient() const { return gradient.matrix(logits.columns); }

  testing::AssertionResult matches(const oracle::choices& expected) const {
    const indices got = ids.read();
    const auto [at, other] = std::ranges::mismatch(got, expected.ids);
    if (at != got.end())
      return testing::AssertionFailure() << "id " << at - got.begin() << " is " << *at << ", not " << *other;
    return all_close(weights.read(), expected.weights);
  }

  executor exec;
  array<float> logit_values;
  array<std::int32_t> mask;
  array<std::int32_t> ids;
  array<float> weights;
  array<float> gradient;  ///< Starts at 1, to tell writing from adding.
  array<float> scalar;
  matrix_view<float> logits;
  routing choices;
  route_options options;
};

inline double weighted_sum(const reals& weights, const std::vector<float>& upstream) {
  return std::inner_product(weights.begin(), weights.end(), upstream.begin(), 0.0);
}

/// Checks the gate's backward pass, after `batch` was routed, against finite differences of the rule.
template <class Gate>
void check_backward(const staged& batch, const sample& data, const Gate& gate, const token_rule& rule) {
  const std::vector<float> upstream = normals(data.tokens * data.k, 99);
  const array<float> weights_gradient(batch.exec, upstream);
  route_backward(batch.exec, gate, batch.logits, batch.choices, weights_gradient.matrix(data.k),
                 batch.logits_gradient(), batch.options);
  reals expected;
  for (std::int64_t token = 0; token < data.tokens; ++token) {
    const reals own = oracle::finite_differences(data.row(token), [&](const reals& logits) {
      const reals weights = data.mask[token] != 0 ? rule(token, logits).weights : reals{};
      return std::inner_product(weights.begin(), weights.end(), upstream.begin() + token * data.k, 0.0);
    });
    expected.insert(expected.end(), own.begin(), own.end());
  }
  EXPECT_TRUE(all_close(batch.gradient.read(), expected, 1e-4));
}

/// Checks a gate, forward and backward, against its rule.
template <class Gate>
void check_gate(const sample& data, const Gate& gate, const token_rule& rule) {
  const staged batch(data);
  EXPECT_TRUE(batch.run(gate).matches(expected_choices(data, widened(data.logits), rule)));
  check_backward(batch, data, gate, rule);
}

}  // namespace hmoe::test
