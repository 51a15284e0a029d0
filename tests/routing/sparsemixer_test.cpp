#include "routing/batch.hpp"

namespace hmoe::test {
namespace {

using SparseMixer = on_device;

/// Leaves out the factor of 0.3333 unless `with_cut`, as the backward pass does.
token_rule sparsemixer_of(const sample& data, double jitter, bool with_cut) {
  return [=](std::int64_t token, reals z) {
    const auto experts = static_cast<int>(data.experts);
    oracle::choices made;
    for (int turn = 0; turn < 2; ++turn) {
      const double best = std::ranges::max(z);
      const reals candidates = oracle::transformed(
          z, [&](double x) { return best - x > 2 * jitter * std::max(std::abs(x), best) ? -HUGE_VAL : x; });
      reals noisy = candidates;
      for (int e = 0; data.options.training && e < experts; ++e)
        noisy[e] += data.draws(token).gumbel(turn * experts + e);
      const std::int32_t id = oracle::top(noisy, 1)[0];
      const bool is_cut = with_cut && z[id] != best && data.draws(token).uniform(2 * experts + turn) < 0.75;
      made.ids.push_back(id);
      made.weights.push_back(oracle::softmax(candidates)[id] * (is_cut ? 0.3333 : 1));
      z[id] = -HUGE_VAL;
    }
    return made;
  };
}

TEST_F(SparseMixer, MatchesItsRuleBothWays) {
  for (const sample& plain :
       {sample::random(20, 2, 2), sample::random(20, 16, 2), sample::random(2, 515, 2)}) {
    for (const sample& data : {plain, plain.in_training()}) {
      for (const float jitter : {0.0F, 0.3F}) {
        const staged batch(data);
        EXPECT_TRUE(
            batch.run(gates::sparsemixer{jitter})
                .matches(expected_choices(data, widened(data.logits), sparsemixer_of(data, jitter, true))));
        if (data.experts <= 16)
          check_backward(batch, data, gates::sparsemixer{jitter}, sparsemixer_of(data, jitter, false));
      }
    }
  }
}

TEST_F(SparseMixer, ChoosesTwoExpertsWhateverTheLogits) {
  const staged batch(sample{3, 3, 2, {0, 0, 0, -HUGE_VALF, -HUGE_VALF, -HUGE_VALF, 1, HUGE_VALF, HUGE_VALF}});
  EXPECT_TRUE(batch.run(gates::sparsemixer{}).matches({{0, 1, 0, 1, 1, 2}, {1.0 / 3, 0.5, 0, 0, 0.5, 1}}));
}

TEST_F(SparseMixer, RefusesBadOptions) {
  EXPECT_TRUE(refuses({"needs 2"}, [] { staged(sample::random(2, 4, 3)).run(gates::sparsemixer{}); }));
  EXPECT_TRUE(refuses({"jitter is -1"}, [] { staged(sample::random(2, 4, 2)).run(gates::sparsemixer{-1}); }));
}

}  // namespace
}  // namespace hmoe::test
