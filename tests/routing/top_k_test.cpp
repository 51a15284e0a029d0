#include "routing/batch.hpp"

namespace hmoe::test {
namespace {

using TopK = on_device;

constexpr float nan_logit = std::numeric_limits<float>::quiet_NaN();
constexpr float inf_logit = std::numeric_limits<float>::infinity();

void check_top_k(const sample& data, gates::top_k gate, bool biased, bool backward) {
  SCOPED_TRACE(detail::text(data.experts, " experts, k ", data.k, ", score ", static_cast<int>(gate.score),
                            ", ", gate.groups, " groups, bias ", biased));
  const staged batch(data);
  const std::vector<float> bias = normals(biased ? data.experts : 0, 5, 0.05F);
  const array<float> stored(batch.exec, bias);
  gate.bias = stored.view();
  const token_rule rule = [&](std::int64_t, const reals& z) { return oracle::top_k(gate, bias, z, data.k); };
  EXPECT_TRUE(batch.run(gate).matches(expected_choices(data, widened(data.logits), rule)));
  if (backward) check_backward(batch, data, gate, rule);
}

testing::AssertionResult routes_to(gates::top_k gate, const std::vector<float>& logits,
                                   const oracle::choices& expected, const std::vector<float>& bias = {}) {
  const staged batch(sample{1, std::ssize(logits), std::ssize(expected.ids), logits});
  const array<float> stored(batch.exec, bias);
  gate.bias = stored.view();
  return batch.run(gate).matches(expected);
}

TEST_F(TopK, EveryShapeMatchesTheOracle) {
  for (const auto& [experts, k] : {std::pair{1, 1},
                                   {5, 5},
                                   {8, 2},
                                   {17, 3},
                                   {60, 4},
                                   {64, 1},
                                   {100, 12},
                                   {256, 8},
                                   {384, 8},
                                   {96, 40},
                                   {700, 33},
                                   {1030, 2}}) {
    for (const gates::top_k& gate : {gates::olmoe, gates::mixtral, gates::gpt_oss, gates::llama4,
                                     gates::kimi_k2, gates::deepseek_v4, gates::kolibri1}) {
      for (const bool biased : {false, true})
        check_top_k(sample::random(9, experts, k), gate, biased, experts <= 17);
    }
  }
}

TEST_F(TopK, GroupsOfAnyWidthMatchTheOracle) {
  for (const auto& [experts, groups] :
       {std::pair{16, 8}, {24, 8}, {160, 8}, {256, 8}, {50, 5}, {200, 40}, {640, 10}}) {
    for (gates::top_k gate :
         {gates::deepseek_v2, gates::deepseek_v3,
          gates::top_k{.renormalize = true, .top_groups = 3, .group_score = group_score::sum_top2},
          gates::top_k{
              .score = score_function::sqrt_softplus, .top_groups = 3, .group_score = group_score::sum_top2},
          gates::top_k{
              .top_groups = 3, .group_score = group_score::sum_top2, .bias_on = bias_target::logits}}) {
      gate.groups = groups;
      for (const bool biased : {false, true})
        check_top_k(sample::random(9, experts, 6), gate, biased, experts <= 24);
    }
  }
}

TEST_F(TopK, BackwardWorksForLongRows) { check_top_k(sample::random(2, 260, 34), gates::olmoe, false, true); }

TEST_F(TopK, TiesGoToTheLowestId) {
  EXPECT_TRUE(routes_to({}, {-0.0F, 0, 0, -0.0F}, {{0, 1}, {0.25, 0.25}}));
  EXPECT_TRUE(routes_to(gates::mixtral, std::vector<float>(300, 2), {{0, 1, 2, 3}, reals(4, 0.25)}));
  EXPECT_TRUE(routes_to({.renormalize = true, .groups = 3}, {0, 0, 0, 1, 1, 0}, {{3}, {1}}));
  sample coarse = sample::random(40, 72, 7);
  for (float& logit : coarse.logits) logit = std::round(2 * logit);
  check_top_k(coarse, gates::olmoe, false, false);
}

TEST_F(TopK, LogitsDecideWhereScoresRound) {
  EXPECT_TRUE(routes_to({}, {0, -200, -150, -300}, {{0, 2}, {1, 0}}));
  EXPECT_TRUE(routes_to(gates::llama4, {50, 70, 60}, {{1, 2}, {1, 1}}));
}

TEST_F(TopK, NanRanksLastAndInfinitiesShareTheMass) {
  EXPECT_TRUE(routes_to({}, {nan_logit, -inf_logit, 1}, {{2, 1, 0}, {NAN, NAN, NAN}}));
  EXPECT_TRUE(routes_to(gates::mixtral, std::vector<float>(40, nan_logit), {{0, 1}, {NAN, NAN}}));
  EXPECT_TRUE(routes_to({}, {-inf_logit, -inf_logit}, {{0, 1}, {0, 0}}));
  EXPECT_TRUE(routes_to({}, {3, inf_logit, 1e38F, inf_logit}, {{1, 3, 2}, {0.5, 0.5, 0}}));
  EXPECT_TRUE(routes_to(gates::llama4, {nan_logit, 0}, {{1, 0}, {NAN, NAN}}, {9, -inf_logit}));
  EXPECT_TRUE(routes_to({.groups = 2}, {0, 0, nan_logit, 200}, {{3, 2}, {NAN, NAN}}));
  EXPECT_TRUE(routes_to(gates::mixtral, {inf_logit, 0, 0}, {{2, 1}, {0, 0}}, {0, 2, 3}));
  EXPECT_TRUE(routes_to(gates::glm_4_5, {-inf_logit, -inf_logit}, {{0, 1}, {0, 0}}));
}

// The oracle works in double precision, which holds these scores.
TEST_F(TopK, RenormalizedScoresKeepTheirRatiosAndGradientsWhereFloatsUnderflow) {
  for (const float shift : {-16.0F, -20.0F, -60.0F, -87.0F, -300.0F}) {
    SCOPED_TRACE(shift);
    sample data = sample::random(5, 24, 4);
    for (float& logit : data.logits) logit += shift;
    for (const bool biased : {false, true}) check_top_k(data, gates::glm_4_5, biased, true);
    check_top_k(data, gates::deepseek_v3, false, true);
    gates::top_k roots = gates::deepseek_v3;
    roots.score = score_function::sqrt_softplus;
    check_top_k(data, roots, false, true);
    // One logit far above the rest, so that the other groups' scores underflow.
    for (std::int64_t token = 0; token < data.tokens; ++token) data.logits[token * 24 + 7] = 0;
    check_top_k(data, gates::deepseek_v3, false, true);
    check_top_k(data, {.groups = 8, .top_groups = 3, .group_score = group_score::sum_top2}, false, false);
  }
  const double larger_share = oracle::sigmoid(1);
  EXPECT_TRUE(
      routes_to(gates::mixtral, {0, -200, -201}, {{2, 1}, {1 - larger_share, larger_share}}, {0, 2, 3}));
  EXPECT_TRUE(routes_to(gates::glm_4_5, {-3e38F, -3e38F, -3e38F}, {{2, 1}, {1.25, 1.25}}, {0, 1, 2}));
}

TEST_F(TopK, ABiasOfZerosAndSaturatedGroupsMakeNoFalseTies) {
  const gates::top_k sigmoids{.score = score_function::sigmoid, .renormalize = true};
  EXPECT_TRUE(routes_to(sigmoids, {-300, -200, -200}, {{1, 2}, {0.5, 0.5}}, {0, 0, 0}));
  gates::top_k grouped = gates::llama4;
  grouped.groups = 3;
  grouped.group_score = group_score::sum_top2;
  EXPECT_TRUE(routes_to(grouped, {90, 30, 40, 41, 1, 1}, {{3, 2}, {1, 1}}));
}

TEST_F(TopK, RootsOfSoftplusesSpanTheRangeOfFloats) {
  const gates::top_k roots{.score = score_function::sqrt_softplus};
  EXPECT_TRUE(routes_to(roots, {1e30F, -inf_logit, 400}, {{0, 2, 1}, {1e15, 20, 0}}));
  EXPECT_TRUE(routes_to({.score = roots.score, .scale = 1e30F}, {-140}, {{0}, {1e30 * std::exp(-70)}}));
  EXPECT_TRUE(routes_to(gates::deepseek_v4, {inf_logit, 9, inf_logit}, {{0, 2, 1}, {0.75, 0.75, 0}}));
  EXPECT_TRUE(routes_to(gates::deepseek_v4, {-inf_logit, -inf_logit}, {{0, 1}, {0, 0}}));
  // The sums of both groups are above 2, where those of sigmoids would have rounded.
  EXPECT_TRUE(routes_to({.score = roots.score, .groups = 2, .group_score = group_score::sum_top2},
                        {49, 49, 400, 25}, {{2}, {20}}));
}

TEST_F(TopK, ExcludedGroupsLoseToNegativeValues) {
  EXPECT_TRUE(routes_to({.score = score_function::sigmoid, .groups = 2}, {0, 0, 0, 0}, {{2, 3}, {0.5, 0.5}},
                        {-3, -3, -2, -9}));
}

template <class Narrow>
void check_narrow_and_strided() {
  sample data = sample::random(10, 43, 3);
  constexpr std::int64_t stride = 47;
  std::vector<Narrow> spaced(data.tokens * stride, Narrow(99.0F));
  for (std::int64_t i = 0; i < std::ssize(data.logits); ++i) {
    Narrow& logit = spaced[1 + i / data.experts * stride + i % data.experts];
    logit = Narrow(data.logits[i]);
    data.logits[i] = static_cast<float>(logit);
  }
  const staged batch(data);
  const array<Narrow> logits(batch.exec, spaced);
  const array<Narrow> gradient(batch.exec, data.tokens * data.experts);
  const matrix_view<const Narrow> view{logits.data() + 1, data.tokens, data.experts, stride};
  route(batch.exec, gates::olmoe, view, batch.choices, batch.options);
  EXPECT_TRUE(batch.matches(expected_choices(
      data, widened(data.logits), [](std::int64_t, const reals& z) { return oracle::top_k({}, {}, z, 3); })));

  route_backward(batch.exec, gates::olmoe, view, batch.choices, batch.choices.weights,
                 gradient.matrix(data.experts), batch.options);
  route_backward(batch.exec, gates::olmoe, batch.logits, batch.choices, batch.choices.weights,
                 batch.logits_gradient(), batch.options);
  const std::vector<Narrow> narrow = gradient.read();
  const std::vector<float> wide = batch.gradient.read();
  for (std::size_t i = 0; i < wide.size(); ++i) ASSERT_EQ(narrow[i].bits, Narrow(wide[i]).bits) << i;
}

TEST_F(TopK, ReadsNarrowStridedLogits) {
  check_narrow_and_strided<float16>();
  check_narrow_and_strided<bfloat16>();
}

TEST_F(TopK, TokensPastTheLiveCountArePadding) {
  staged batch(sample{3, 2, 1, {0, 0, 0, 0, 0, 0}});
  const array<std::int32_t> live(batch.exec, indices{2});
  batch.choices.live_tokens = live.data();
  EXPECT_TRUE(batch.run(gates::olmoe).matches({{0, 0, no_expert}, {0.5, 0.5, 0}}));
}

TEST_F(TopK, AnEmptyBatchHasNoLoss) {
  const staged batch(sample{0, 8, 2, {}});
  apply_capacity(batch.run(gates::mixtral).exec, {.experts = 8}, batch.choices);
  EXPECT_EQ(batch.loss(losses::balance{}), 0);
  EXPECT_EQ(batch.loss(losses::z{}), 0);
}

TEST_F(TopK, BadArgumentsAreNamedAndNothingIsWritten) {
  const staged batch(sample::random(4, 12, 5));
  const array<float> short_bias(batch.exec, 3);
  EXPECT_TRUE(refuses({"groups is 8", "12 experts"}, [&] { batch.run(gates::deepseek_v3); }));
  EXPECT_TRUE(refuses({"top_groups is 4"}, [&] { batch.run(gates::top_k{.groups = 3, .top_groups = 4}); }));
  EXPECT_TRUE(refuses({"is 5", "only 4 experts"}, [&] { batch.run(gates::top_k{.groups = 3}); }));
  EXPECT_TRUE(refuses({"bias has 3"}, [&] { batch.run(gates::top_k{.bias = short_bias.view()}); }));
  EXPECT_TRUE(refuses({"scale is inf"}, [&] { batch.run(gates::top_k{.scale = inf_logit}); }));
  EXPECT_TRUE(refuses({"logits has 3 rows"},
                      [&] { route(batch.exec, gates::olmoe, batch.logits.slice(0, 3), batch.choices); }));
  EXPECT_TRUE(refuses({"is 5", "only 3 experts"}, [&] {
    route(batch.exec, gates::olmoe, matrix_view{batch.logits.data, 4, 3}, batch.choices);
  }));
  EXPECT_TRUE(
      refuses({"overlap"}, [&] { route(batch.exec, gates::olmoe, batch.choices.weights, batch.choices); }));
  EXPECT_EQ(batch.ids.read(), indices(20, 77));
}

}  // namespace
}  // namespace hmoe::test
