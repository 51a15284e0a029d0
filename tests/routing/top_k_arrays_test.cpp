// The top-k gate's given ids, expert scales, and identity and skip experts.
#include "routing/batch.hpp"

namespace hmoe::test {
namespace {

using TopKArrays = on_device;

/// The weights of these ids, from the definition.
reals weights_of_ids(const gates::top_k& gate, const reals& scales, const reals& logits, const indices& ids) {
  const reals s = gate.score == score_function::softmax_of_top_k ? oracle::softmax(logits)
                                                                 : oracle::scores(gate.score, logits);
  reals weights;
  for (const std::int32_t id : ids) weights.push_back(id == no_expert ? 0 : s[id]);
  if (gate.renormalize || gate.score == score_function::softmax_of_top_k)
    weights = oracle::normalized(weights);
  for (std::size_t j = 0; j < ids.size(); ++j)
    weights[j] *= ids[j] == no_expert ? 0 : gate.scale * scales[ids[j]];
  return weights;
}

/// Runs the gate with random expert scales, drops every fifth choice, and checks each output of both passes.
void check_all_arrays(const sample& data, gates::top_k gate, const indices& given = {}) {
  SCOPED_TRACE(detail::text(data.experts, " experts, score ", static_cast<int>(gate.score), ", ",
                            given.size(), " ids"));
  const staged batch(data);
  const std::int64_t first_identity = data.experts - gate.skip_experts - gate.identity_experts;
  const auto is_identity = [&](std::int32_t id) {
    return id >= first_identity && id < first_identity + gate.identity_experts;
  };
  const std::vector<float> scales = normals(data.experts, 6);
  const std::vector<float> upstream = normals(data.tokens * data.k, 7);
  const std::vector<float> of_identity = normals(data.tokens, 8);
  const array<float> stored_scales(batch.exec, scales);
  const array<float> stored_upstream(batch.exec, upstream);
  const array<float> stored_of_identity(batch.exec, of_identity);
  const array<float> scales_gradient(batch.exec, scales);
  const array<float> identity_weights(batch.exec, of_identity);
  const array<std::int32_t> stored_given(batch.exec, given);
  const array<std::int32_t> chosen_ids(batch.exec, data.tokens * data.k);
  if (!given.empty()) gate.given_ids = stored_given.matrix(data.k);
  gate.chosen_ids = chosen_ids.matrix(data.k);
  gate.expert_scales = stored_scales.view();
  gate.expert_scales_gradient = scales_gradient.view();
  if (gate.identity_experts > 0) {
    gate.identity_weights = identity_weights.view();
    gate.identity_weights_gradient = stored_of_identity.view();
  }

  const auto choose = [&](const reals& logits, const reals& own_scales) {
    return expected_choices(data, logits, [&](std::int64_t token, const reals& z) {
      const indices ids = given.empty()
                              ? oracle::top(z, data.k)
                              : indices(given.begin() + token * data.k, given.begin() + (token + 1) * data.k);
      return oracle::choices{ids, weights_of_ids(gate, own_scales, z, ids)};
    });
  };
  const oracle::choices chosen = choose(widened(data.logits), widened(scales));
  oracle::choices sent = chosen;
  reals identity_sums(data.tokens);
  for (std::int64_t i = 0; i < std::ssize(sent.ids); ++i) {
    if (sent.ids[i] < first_identity) continue;
    if (is_identity(sent.ids[i])) identity_sums[i / data.k] += sent.weights[i];
    sent.ids[i] = no_expert;
    sent.weights[i] = 0;
  }
  EXPECT_TRUE(batch.run(gate).matches(sent));
  EXPECT_EQ(chosen_ids.read(), chosen.ids);
  if (gate.identity_experts > 0) {
    EXPECT_TRUE(all_close(identity_weights.read(), identity_sums));
  }

  for (std::size_t i = 0; i < sent.ids.size(); i += 5) sent.ids[i] = no_expert;
  const array<std::int32_t> kept(batch.exec, sent.ids);
  route_backward(batch.exec, gate, batch.logits, routing{kept.matrix(data.k), batch.choices.weights},
                 stored_upstream.matrix(data.k), batch.logits_gradient(), batch.options);
  const auto objective = [&](const reals& logits, const reals& own_scales) {
    const reals weights = choose(logits, own_scales).weights;
    double sum = 0;
    for (std::int64_t i = 0; i < std::ssize(weights); ++i) {
      if (sent.ids[i] != no_expert) sum += weights[i] * upstream[i];
      if (is_identity(chosen.ids[i])) sum += weights[i] * of_identity[i / data.k];
    }
    return sum;
  };
  const auto by_logits = [&](const reals& logits) { return objective(logits, widened(scales)); };
  const auto by_scales = [&](const reals& own) { return objective(widened(data.logits), own); };
  EXPECT_TRUE(
      all_close(batch.gradient.read(), oracle::finite_differences(widened(data.logits), by_logits), 1e-4));
  EXPECT_TRUE(
      all_close(scales_gradient.read(), oracle::finite_differences(widened(scales), by_scales), 1e-4));
}

TEST_F(TopKArrays, MatchTheDefinitionBothWays) {
  const sample data = sample::random(12, 7, 2);
  // With repeats, a token of no choices, and tokens of identity and skip experts alone.
  const indices given{0, 0, -1, -1, 4, 5, 1, 2, 6, 6, -1, 2, 3, -1, 5, 0, 1, 6, 2, 3, 0, 1, 4, 4};
  for (gates::top_k gate : {gates::olmoe, gates::gemma4, gates::gpt_oss, gates::llama4, gates::deepseek_v4}) {
    for (const auto& [identity, skip] : {std::pair{0, 0}, {3, 0}, {0, 3}, {2, 1}}) {
      gate.identity_experts = identity;
      gate.skip_experts = skip;
      check_all_arrays(data, gate);
      check_all_arrays(data, gate, given);
    }
  }
}

TEST_F(TopKArrays, WorkForLongRows) {
  check_all_arrays(sample::random(1, 513, 12), gates::longcat_flash);
  check_all_arrays(sample::random(2, 50, 34),
                   {.renormalize = true, .identity_experts = 9, .skip_experts = 9});
}

TEST_F(TopKArrays, ATableGivesEachTokenItsRow) {
  const staged batch(sample{3, 3, 2, std::vector<float>(9), {1, 0, 1}});
  const array<std::int32_t> table(batch.exec, indices{0, 1, 2, 2, 1, -1, 2, 0});
  const array<std::int64_t> words(batch.exec, std::vector<std::int64_t>{3, -100, 2});
  gates::top_k gate = gates::deepseek_v4;
  gate.given_ids = table.matrix(2);
  gate.token_ids = words.view();
  EXPECT_TRUE(batch.run(gate).matches({{2, 0, -1, -1, 1, -1}, {0.75, 0.75, 0, 0, 1.5, 0}}));
  gate.token_ids = {};
  staged(batch.exec, sample{0, 3, 2, {}}).run(gate);
}

TEST_F(TopKArrays, IdsOutOfRangeNeverPassForSkipExperts) {
  const staged batch(sample{2, 3, 1, std::vector<float>(6)});
  const array<std::int32_t> ids(batch.exec, indices{2, 3});
  const array<std::int64_t> words(batch.exec, std::vector<std::int64_t>{0, 2});
  const gates::top_k given{.given_ids = ids.matrix(1), .skip_experts = 1};
  const gates::top_k by_table{.given_ids = ids.matrix(1), .token_ids = words.view(), .skip_experts = 1};
  if (on_gpu) {
    EXPECT_TRUE(batch.run(given).matches({{no_expert, 3}, {0, NAN}}));
    EXPECT_TRUE(batch.run(by_table).matches({{no_expert, INT32_MAX}, {0, NAN}}));
  } else {
    EXPECT_TRUE(refuses({"given_ids has 3 for token 1"}, [&] { batch.run(given); }));
    EXPECT_TRUE(refuses({"token_ids[1] is 2", "2 rows"}, [&] { batch.run(by_table); }));
  }
}

TEST_F(TopKArrays, ANanLogitShowsInTheIdentityWeightAndTheScalesGradient) {
  const staged batch(sample{1, 3, 1, {NAN, 0, 1}});
  const array<float> ones(batch.exec, std::vector<float>(3, 1));
  const array<float> scales_gradient(batch.exec, 3);
  const gates::top_k gate{.expert_scales = ones.view(),
                          .expert_scales_gradient = scales_gradient.view(),
                          .identity_experts = 1,
                          .identity_weights = batch.scalar.view(),
                          .identity_weights_gradient = ones.view().slice(0, 1)};
  EXPECT_TRUE(batch.run(gate).matches({{no_expert}, {0}}));
  EXPECT_TRUE(std::isnan(batch.scalar.read()[0]));
  route_backward(batch.exec, gate, batch.logits, batch.choices, batch.choices.weights,
                 batch.logits_gradient());
  EXPECT_TRUE(all_close(batch.gradient.read(), {NAN, NAN, NAN}));
  EXPECT_TRUE(all_close(scales_gradient.read(), {0, 0, NAN}));
}

TEST_F(TopKArrays, AnEmptyBatchGivesTheScalesAGradientOfZero) {
  const staged batch(sample{0, 3, 1, {}});
  const array<float> scales(batch.exec, 3);
  const array<float> gradient(batch.exec, std::vector<float>(3, 1));
  const gates::top_k gate{
      .expert_scales = scales.view(), .expert_scales_gradient = gradient.view(), .identity_experts = 1};
  route_backward(batch.exec, gate, batch.logits, batch.run(gate).choices, batch.choices.weights,
                 batch.logits_gradient());
  EXPECT_EQ(gradient.read(), std::vector<float>(3));
}

TEST_F(TopKArrays, BadOnesAreNamedAndNothingIsWritten) {
  const staged batch(sample::random(4, 4, 1));
  const array<float> floats(batch.exec, 4);
  const array<std::int64_t> words(batch.exec, 4);
  const auto forward = [&](const char* phrase, const gates::top_k& gate) {
    return refuses({phrase}, [&] { batch.run(gate); });
  };
  const auto backward = [&](const char* phrase, const gates::top_k& gate) {
    return refuses({phrase}, [&] {
      route_backward(batch.exec, gate, batch.logits, batch.choices, batch.choices.weights,
                     batch.logits_gradient());
    });
  };
  EXPECT_TRUE(forward("leave no real expert", gates::longcat_flash));
  EXPECT_TRUE(forward("skip_experts is -1", {.skip_experts = -1}));
  EXPECT_TRUE(forward("identity_weights has 0 elements", {.identity_experts = 1}));
  EXPECT_TRUE(forward("identity_experts is 0", {.identity_weights = floats.view()}));
  EXPECT_TRUE(forward("expert_scales has 1", {.expert_scales = batch.scalar.view()}));
  EXPECT_TRUE(forward("not given_ids", {.token_ids = words.view()}));
  EXPECT_TRUE(forward("given_ids has the shape [2, 2]", {.given_ids = batch.mask.matrix(2)}));
  EXPECT_TRUE(forward("given_ids and routing.ids overlap", {.given_ids = batch.choices.ids}));
  EXPECT_TRUE(forward("chosen_ids and routing.ids overlap", {.chosen_ids = batch.choices.ids}));
  EXPECT_TRUE(backward("identity_weights_gradient has 0", {.identity_experts = 1}));
  EXPECT_TRUE(backward("not expert_scales", {.expert_scales_gradient = floats.view()}));
  EXPECT_TRUE(backward("overlap", {.expert_scales = floats.view(), .expert_scales_gradient = floats.view()}));
  EXPECT_EQ(batch.ids.read(), indices(4, 77));
  EXPECT_EQ(batch.gradient.read(), std::vector<float>(16, 1));
}

}  // namespace
}  // namespace hmoe::test
