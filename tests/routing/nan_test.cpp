// A real token's NaN logit shows in its weights, its gradient and the losses. Padding's does not.
#include "routing/batch.hpp"

namespace hmoe::test {
namespace {

using NanLogits = on_device;

/// Tokens 1 and 2 have one odd logit, the last and the first. Token 3 is padding, and all of its are NaN.
sample with_odd_logits(std::int64_t experts, std::int64_t k, float odd) {
  sample data = sample::random(6, experts, k).in_training();
  data.logits[2 * experts - 1] = data.logits[2 * experts] = odd;
  std::fill_n(data.logits.begin() + 3 * experts, experts, NAN);
  return data;
}

/// What `clean`, a row per token, becomes when tokens 1 and 2 show their NaN.
reals with_nan_rows(const std::vector<float>& clean, std::int64_t columns) {
  EXPECT_TRUE(std::ranges::none_of(clean, [](float value) { return std::isnan(value); }));
  reals expected = widened(clean);
  std::fill_n(expected.begin() + columns, 2 * columns, NAN);
  return expected;
}

/// Minus infinity ranks where NaN does and has no mass either, so it gives the ids.
template <class GateOf>
void check_nan_shows(const char* name, std::int64_t k, const GateOf& gate_of) {
  // Rows of whole vectors, of a part of one, and too long for a GPU's registers.
  for (const std::int64_t experts : {16, 20, 516}) {
    SCOPED_TRACE(detail::text(name, ", ", experts, " experts"));
    const staged clean(with_odd_logits(experts, k, -HUGE_VALF));
    const staged batch(with_odd_logits(experts, k, NAN));
    const array<float> upstream(batch.exec, normals(6 * k, 3));
    const array<float> noise(batch.exec, normals(6 * experts, 4));
    const auto gate = gate_of(noise.matrix(experts));
    for (const staged* one : {&clean, &batch}) {
      route_backward(one->exec, gate, one->logits, one->run(gate).choices, upstream.matrix(k),
                     one->logits_gradient(), one->options);
    }
    oracle::choices expected{clean.ids.read(), with_nan_rows(clean.weights.read(), k)};
    for (std::size_t i = 0; i < expected.ids.size(); ++i) {
      if (expected.ids[i] == no_expert) expected.weights[i] = 0;
    }
    EXPECT_TRUE(batch.matches(expected));
    EXPECT_TRUE(all_close(batch.gradient.read(), with_nan_rows(clean.gradient.read(), experts)));
  }
}

TEST_F(NanLogits, EveryGateKeepsItsIdsAndShowsThem) {
  const auto check = [](const char* name, std::int64_t k, auto gate) {
    check_nan_shows(name, k, [gate](auto) { return gate; });
  };
  for (const gates::top_k& gate :
       {gates::olmoe, gates::mixtral, gates::llama4, gates::kimi_k2, gates::deepseek_v4})
    check("top_k", 2, gate);
  check("k_top_1", 2, gates::k_top_1{});
  check("sam", 2, gates::sam{2});
  check("dense_to_sparse", 4, gates::dense_to_sparse{.threshold = 0.01F});
  check("sparsemixer", 2, gates::sparsemixer{0.2F});
  check("gshard", 2, gates::gshard{});
  check("switch_top_1", 1, gates::switch_top_1{0.1F});
  check("topology_aware", 2, gates::topology_aware{});
  check("swipe", 2, gates::swipe{});
  check("expert_choice", 3, gates::expert_choice{2});
  check_nan_shows("noisy_top_k", 2, [](matrix_view<float> noise) { return gates::noisy_top_k{noise}; });
}

TEST_F(NanLogits, TheBalancedGateShowsThemBothWays) {
  const staged batch(sample{2, 2, 1, {NAN, 0, 0, 0}});
  EXPECT_TRUE(batch.run(gates::balanced{}).matches({{1, 0}, {NAN, 0.5}}));
  route_backward(batch.exec, gates::balanced{}, batch.logits, batch.choices, batch.choices.weights,
                 batch.logits_gradient());
  EXPECT_TRUE(all_close(batch.gradient.read(), {NAN, NAN, 0.125, 0}));
}

TEST_F(NanLogits, AThresholdDoesNotHideThem) {
  const staged batch(sample{1, 3, 2, {NAN, NAN, NAN}});
  EXPECT_TRUE(batch.run(gates::dense_to_sparse{}).matches({{0, no_expert}, {NAN, 0}}));
}

TEST_F(NanLogits, NoiseLogitsCountInTraining) {
  const staged batch(sample{1, 2, 1, {50, 0}}.in_training());
  const array<float> noise(batch.exec, std::vector<float>{0, NAN});
  const array<float> noise_gradient(batch.exec, 2);
  const gates::noisy_top_k gate{noise.matrix(2), noise_gradient.matrix(2)};
  EXPECT_TRUE(batch.run(gate).matches({{0}, {NAN}}));
  EXPECT_TRUE(std::isnan(batch.loss(losses::importance_and_load{gate})));
  route_backward(batch.exec, gate, batch.logits, batch.choices, batch.scalar.matrix(1),
                 batch.logits_gradient(), batch.options);
  EXPECT_TRUE(all_close(noise_gradient.read(), {NAN, NAN}));
}

TEST_F(NanLogits, EveryLossAndItsGradientShowThem) {
  constexpr std::int64_t experts = 20;
  const auto check = [](const auto& loss) {
    const staged clean(with_odd_logits(experts, 2, -HUGE_VALF));
    const staged batch(with_odd_logits(experts, 2, NAN));
    EXPECT_TRUE(std::isfinite(clean.loss(loss)));
    EXPECT_TRUE(std::isnan(batch.loss(loss)));
    loss_backward(batch.exec, loss, batch.logits, batch.choices, 1, batch.logits_gradient(), batch.options);
    const reals gradient = widened(batch.gradient.read());
    for (const double value : oracle::part(gradient, experts, 2 * experts)) EXPECT_TRUE(std::isnan(value));
    EXPECT_EQ(oracle::part(gradient, 3 * experts, experts), reals(experts, 1));
  };
  const array<float> noise(make_executor(), normals(6 * experts, 4));
  check(losses::balance{});
  check(losses::balance{.score = score_function::sigmoid});
  check(losses::z{});
  check(losses::alignment{{2}});
  check(losses::importance_and_load{{noise.matrix(experts)}});
}

}  // namespace
}  // namespace hmoe::test
