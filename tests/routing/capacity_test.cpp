#include "routing/batch.hpp"

namespace hmoe::test {
namespace {

using Capacity = on_device;

TEST_F(Capacity, TheFactorIsTheDecimalThatWasWritten) {
  EXPECT_EQ(expert_capacity({.experts = 8, .factor = 1.1}, 400, 1), 55);
  EXPECT_EQ(expert_capacity({.experts = 8, .factor = 1.1F}, 400, 1), 55);
  EXPECT_EQ(expert_capacity({.experts = 8, .factor = 1.1000001}, 400, 1), 56);
  EXPECT_EQ(expert_capacity({.experts = 1, .factor = 1.01171875}, 256, 1), 259);
  EXPECT_EQ(expert_capacity({.experts = 4, .factor = 1e-300}, 9, 1), 1);
  EXPECT_EQ(expert_capacity({.experts = 4}, 9, 2), 5);
  EXPECT_EQ(expert_capacity({.experts = 4, .factor = 0, .minimum = 7}, 900, 2), 7);
}

TEST_F(Capacity, EachOrderKeepsWhatOneQueueWould) {
  for (const auto& [tokens, k] : {std::pair{50, 1}, {420, 3}, {30, 20}}) {
    sample data = sample::random(tokens, 24, k);
    std::copy_n(data.logits.begin(), data.logits.size() / 3,
                data.logits.end() - std::ssize(data.logits) / 3);  // equal weights
    for (const keep_order keep :
         {keep_order::token_order, keep_order::choice_order, keep_order::highest_weight}) {
      const staged batch(data);
      batch.run(gates::olmoe);
      oracle::choices expected{batch.ids.read(), widened(batch.weights.read())};
      const indices asked = expected.ids;
      const capacity_options options{
          .experts = 24, .factor = 0.75, .keep = keep, .renormalize_after_drop = k == 3};
      const array<std::int32_t> counts(batch.exec, 3 * 24);
      apply_capacity(batch.exec, options, batch.choices,
                     {counts.view().slice(0, 24), counts.view().slice(24, 24), counts.view().slice(48, 24)});
      oracle::drop(expected, k, options, (tokens * k + 31) / 32);
      EXPECT_TRUE(batch.matches(expected));
      const indices got = counts.read();
      for (int e = 0; e < 24; ++e) {
        EXPECT_EQ(got[e], std::ranges::count(asked, e));
        EXPECT_EQ(got[24 + e], std::ranges::count(expected.ids, e));
        EXPECT_EQ(got[48 + e], got[e] - got[24 + e]);
      }
    }
  }
}

TEST_F(Capacity, TakesWideRepeatedIdsAndLeavesBadOnes) {
  const executor exec = make_executor();
  constexpr std::int64_t bad = (std::int64_t{1} << 32) + 1;
  const array<std::int64_t> ids(exec, std::vector<std::int64_t>{1, 1, bad, 1, -1, 0});
  const array<float> weights(exec, std::vector<float>(6, 1));
  apply_capacity(exec, {.experts = 3}, basic_routing<std::int64_t>{ids.matrix(2), weights.matrix(2)});
  EXPECT_EQ(ids.read(), (std::vector<std::int64_t>{1, 1, bad, -1, -1, 0}));
}

TEST_F(Capacity, BackwardThroughDroppingMatchesFiniteDifferences) {
  const sample data = sample::random(12, 6, 3);
  const std::vector<float> upstream = normals(36, 2);
  for (const gates::top_k& gate : {gates::olmoe, gates::mixtral, gates::glm_4_5}) {
    for (const bool renormalize : {false, true}) {
      const capacity_options options{.experts = 6,
                                     .factor = 0.5,
                                     .keep = keep_order::choice_order,
                                     .renormalize_after_drop = renormalize};
      const staged batch(data);
      const array<float> before(batch.exec, batch.run(gate).weights.read());
      const array<float> gradient(batch.exec, upstream);
      apply_capacity(batch.exec, options, batch.choices);
      capacity_backward(batch.exec, options, batch.choices, before.matrix(3), gradient.matrix(3));
      route_backward(batch.exec, gate, batch.logits, batch.choices, gradient.matrix(3),
                     batch.logits_gradient(), batch.options);
      const reals expected = oracle::finite_differences(widened(data.logits), [&](const reals& logits) {
        oracle::choices all = expected_choices(
            data, logits, [&](std::int64_t, const reals& z) { return oracle::top_k(gate, {}, z, 3); });
        oracle::drop(all, 3, options, 3);
        return weighted_sum(all.weights, upstream);
      });
      EXPECT_TRUE(all_close(batch.gradient.read(), expected, 1e-4));
    }
  }
}

TEST_F(Capacity, NanStaysInKeptWeightsAlone) {
  const staged batch(sample{2, 3, 2, {2, 1, 0, 2, NAN, 1}});
  apply_capacity(batch.exec, {.experts = 3, .factor = 0.5, .renormalize_after_drop = true},
                 batch.run(gates::olmoe).choices);
  const double first = oracle::sigmoid(1);
  EXPECT_TRUE(batch.matches({{0, 1, no_expert, 2}, {first, 1 - first, 0, NAN}}));
}

TEST_F(Capacity, BackwardKeepsTheRatiosOfTinyWeights) {
  const staged batch(sample{1, 2, 2, {1, 0}});
  const array<float> before(batch.exec, std::vector{0x3p-120F, 0x1p-120F});
  const array<float> gradient(batch.exec, std::vector{0x1p-40F, 0.0F});
  capacity_backward(batch.exec, {.experts = 2, .renormalize_after_drop = true},
                    batch.run(gates::olmoe).choices, before.matrix(2), gradient.matrix(2));
  // The slopes of a / (a + b) are b / (a + b)^2 and -a / (a + b)^2.
  EXPECT_EQ(gradient.read(), (std::vector{0x1p76F, -0x3p76F}));
}

TEST_F(Capacity, BadOptionsAreNamed) {
  EXPECT_TRUE(refuses({"experts is 0"}, [] { expert_capacity({}, 1, 1); }));
  EXPECT_TRUE(refuses({"factor is -1"}, [] { expert_capacity({.experts = 2, .factor = -1}, 1, 1); }));
  EXPECT_TRUE(refuses({"factor is inf"}, [] { expert_capacity({.experts = 2, .factor = HUGE_VAL}, 1, 1); }));
  EXPECT_TRUE(refuses({"minimum is -2"}, [] { expert_capacity({.experts = 2, .minimum = -2}, 1, 1); }));
}

TEST_F(Capacity, BiasMovesAgainstTheLoad) {
  const executor exec = make_executor();
  const array<std::int32_t> loads(exec, indices{9, 4, 0, 3});
  const array<float> bias(exec, std::vector<float>(4, 1));
  update_bias(exec, loads.view(), 0.25F, bias.view());
  EXPECT_EQ(bias.read(), (std::vector<float>{0.75F, 1, 1.25F, 1.25F}));
}

}  // namespace
}  // namespace hmoe::test
