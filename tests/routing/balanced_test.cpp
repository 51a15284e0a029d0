#include "routing/batch.hpp"

namespace hmoe::test {
namespace {

using Balanced = on_device;

/// An even assignment is the best one if no cycle of moves gains, where an expert with one token more than
/// another may also hand over that surplus. Floyd and Warshall's closure finds such a cycle.
testing::AssertionResult is_best_even_assignment(const sample& data, const indices& ids) {
  const std::int64_t experts = data.experts;
  indices counts(experts);
  std::vector<reals> gain(experts, reals(experts, -HUGE_VAL));
  for (std::int64_t token = 0; token < data.tokens; ++token) {
    if (data.mask[token] == 0) continue;
    ++counts.at(ids[token]);
    const reals z = data.row(token);
    for (int to = 0; to < experts; ++to)
      gain[ids[token]][to] = std::max(gain[ids[token]][to], z[to] - z[ids[token]]);
  }
  if (std::ranges::max(counts) > std::ranges::min(counts) + 1) return testing::AssertionFailure() << "uneven";
  for (int from = 0; from < experts; ++from) {
    for (int to = 0; to < experts; ++to) {
      if (counts[from] < counts[to]) gain[from][to] = std::max(gain[from][to], 0.0);
    }
  }
  for (int via = 0; via < experts; ++via) {
    for (reals& from : gain) {
      for (int to = 0; to < experts; ++to) from[to] = std::max(from[to], from[via] + gain[via][to]);
    }
  }
  for (int e = 0; e < experts; ++e) {
    if (gain[e][e] > 1e-6) return testing::AssertionFailure() << "a cycle through expert " << e << " gains";
  }
  return testing::AssertionSuccess();
}

TEST_F(Balanced, SharesAreEvenAndTheScoreIsTheBest) {
  for (const auto& [tokens, experts] :
       {std::pair{0, 3}, {5, 1}, {3, 8}, {28, 6}, {61, 7}, {200, 16}, {40, 130}}) {
    for (unsigned seed = 0; seed < (on_gpu ? 1 : 20); ++seed) {
      const sample data = sample::random(tokens, experts, 1, seed);
      EXPECT_TRUE(is_best_even_assignment(data, staged(data).run(gates::balanced{}).ids.read()))
          << tokens << " x " << experts << ", seed " << seed;
    }
  }
}

TEST_F(Balanced, CopesWithTiesAndRepeatedTokens) {
  sample data = sample::random(90, 8, 1);
  const auto check = [&] {
    EXPECT_TRUE(is_best_even_assignment(data, staged(data).run(gates::balanced{}).ids.read()));
  };
  for (int i = 8; i < 400; ++i) data.logits[i] = data.logits[i % 8];
  check();
  for (float& logit : data.logits) logit = std::round(logit);
  check();
  std::ranges::fill(data.logits, 0.0F);
  check();
}

TEST_F(Balanced, StructuredLogitsGetTheBestScore) {
  constexpr int experts = 12;
  // Enough that the prices are taken from a sample.
  sample data = sample::random(on_gpu ? 350 : 1500, experts, 1);
  const std::vector<float> noise = data.logits;
  const std::vector<float> of_token = normals(data.tokens, 2);
  const std::vector<float> of_expert = normals(experts, 3);
  const std::vector<std::function<float(float, float, float)>> kinds{
      [](float a, float b, float x) { return a * b + 0.01F * x; },
      [](float a, float b, float /*x*/) { return -(a - b) * (a - b); },
      [](float a, float b, float /*x*/) { return a > 0.5F ? b : -b; }};
  for (const auto& kind : kinds) {
    for (std::size_t i = 0; i < noise.size(); ++i)
      data.logits[i] = kind(of_token[i / experts], of_expert[i % experts], noise[i]);
    EXPECT_TRUE(is_best_even_assignment(data, staged(data).run(gates::balanced{}).ids.read()));
  }
}

TEST_F(Balanced, TinyHugeAndMaskedLogitsGetTheBestScore) {
  sample data = sample::random(40, 5, 1);
  for (const int exponent : {-100, -35, 12, 30, 100}) {
    sample scaled = data;
    for (float& logit : scaled.logits) logit = std::ldexp(logit, exponent);
    EXPECT_TRUE(is_best_even_assignment(data, staged(scaled).run(gates::balanced{}).ids.read())) << exponent;
  }
  for (int token = 0; token < 40; ++token) data.logits[token * 5 + token % 5] = -3e38F;
  EXPECT_TRUE(is_best_even_assignment(data, staged(data).run(gates::balanced{}).ids.read()));
}

TEST_F(Balanced, AvoidsNanAndMinusInfinity) {
  const sample data{3, 3, 1, {NAN, NAN, NAN, HUGE_VALF, NAN, 0, 0, -HUGE_VALF, 0}};
  EXPECT_TRUE(staged(data).run(gates::balanced{}).matches({{1, 0, 2}, {NAN, NAN, 0.5}}));
}

TEST_F(Balanced, TheWeightIsTheSigmoid) {
  const sample data = sample::random(14, 4, 1);
  const indices ids = staged(data).run(gates::balanced{}).ids.read();
  check_gate(data, gates::balanced{}, [&](std::int64_t token, const reals& z) {
    return oracle::choices{{ids[token]}, {oracle::sigmoid(z[ids[token]])}};
  });
}

}  // namespace
}  // namespace hmoe::test
