#include "routing/batch.hpp"

namespace hmoe::test {
namespace {

using Gates = on_device;

TEST_F(Gates, KTop1TakesTheBestOfEachRun) {
  for (const auto& [experts, k] : {std::pair{6, 6}, {12, 3}, {40, 2}, {80, 40}}) {
    check_gate(sample::random(8, experts, k), gates::k_top_1{},
               [runs = k, width = experts / k](std::int64_t, const reals& z) {
                 oracle::choices own;
                 for (int run = 0; run < runs; ++run) {
                   const reals p = oracle::softmax(oracle::part(z, run * width, width));
                   own.ids.push_back(run * width + oracle::top(p, 1)[0]);
                   own.weights.push_back(std::ranges::max(p));
                 }
                 return own;
               });
  }
  EXPECT_TRUE(staged(sample{1, 6, 3, {NAN, NAN, 1, 1, NAN, -HUGE_VALF}})
                  .run(gates::k_top_1{})
                  .matches({{0, 2, 5}, {NAN, NAN, NAN}}));
}

TEST_F(Gates, SamStaysInOneGroup) {
  for (const auto& [experts, groups] : {std::pair{12, 3}, {40, 2}, {72, 36}}) {
    check_gate(sample::random(8, experts, 2), gates::sam{groups},
               [count = groups](std::int64_t, const reals& z) { return oracle::sam(count, z, 2); });
  }
}

TEST_F(Gates, HashDependsOnTheWordAndSeedAloneAndSpreadsEvenly) {
  constexpr int words = 2000;
  const staged batch(sample{2 * words, 4, 1, std::vector<float>(8 * words)});
  std::vector<std::int64_t> text(2 * words);
  for (int token = 0; token < 2 * words; ++token) text[token] = token % words;
  const array<std::int64_t> token_ids(batch.exec, text);
  route(batch.exec, gates::hash{token_ids.view()}, matrix_view<float>{nullptr, 2 * words, 4}, batch.choices);
  const indices ids = batch.ids.read();
  EXPECT_TRUE(std::equal(ids.begin(), ids.begin() + words, ids.begin() + words));
  for (int e = 0; e < 4; ++e) EXPECT_NEAR(std::ranges::count(ids, e), words / 2.0, 150);
  EXPECT_EQ(batch.weights.read(), std::vector<float>(2 * words, 1));
  EXPECT_NE(batch.run(gates::hash{token_ids.view(), 1}).ids.read(), ids);
}

TEST_F(Gates, HashFollowsATable) {
  const executor exec = make_executor();
  const array<std::int64_t> words(exec, std::vector<std::int64_t>{2, 0, 2, -100});
  const array<std::int32_t> table(exec, indices{4, 1, 3});
  const gates::hash gate{.token_ids = words.view(), .table = table.matrix(1)};
  sample data = sample::random(4, 5, 1);
  check_gate(data, gate,
             [](std::int64_t token, const reals&) { return oracle::choices{{token == 1 ? 4 : 3}, {1}}; });
  data.mask[3] = 1;
  if (on_gpu) {
    EXPECT_GE(staged(data).run(gate).ids.read()[3], 5);
  } else {
    EXPECT_TRUE(refuses({"token_ids[3] is -100"}, [&] { staged(data).run(gate); }));
  }
}

TEST_F(Gates, ZeroSendsEverythingToExpertZero) {
  check_gate(sample::random(5, 3, 4), gates::zero{},
             [](std::int64_t, const reals&) { return oracle::choices{indices(4, 0), reals(4, 0.25)}; });
}

TEST_F(Gates, DenseToSparseKeepsFewerAsItCools) {
  for (const sample& data : {sample::random(10, 9, 6), sample::random(10, 9, 6).in_training()}) {
    std::int64_t dropped_before = -1;
    for (const float temperature : {4.0F, 1.0F, 0.25F}) {
      const gates::dense_to_sparse gate{temperature, 0.03F};
      check_gate(data, gate, [&](std::int64_t token, reals z) {
        for (int e = 0; e < 9; ++e)
          z[e] = (z[e] + (data.options.training ? data.draws(token).gumbel(e) : 0)) / temperature;
        oracle::choices own = oracle::top_k({}, {}, z, 6);
        for (int j = 0; j < 6; ++j) {
          if (own.weights[j] > 0.03) continue;
          own.ids[j] = no_expert;
          own.weights[j] = 0;
        }
        return own;
      });
      const std::int64_t dropped = std::ranges::count(staged(data).run(gate).ids.read(), no_expert);
      EXPECT_GT(dropped, dropped_before);
      dropped_before = dropped;
    }
  }
}

TEST_F(Gates, NoisyTopKAndBothGradientsMatchTheRule) {
  for (const sample& data : {sample::random(10, 11, 3), sample::random(10, 11, 3).in_training()}) {
    const executor exec = make_executor();
    const std::vector<float> noise = normals(110, 8);
    const array<float> noise_logits(exec, noise);
    const array<float> noise_gradient(exec, noise);
    const auto rule_with = [&](const reals& raw) -> token_rule {
      return [&data, raw](std::int64_t token, reals z) {
        for (int e = 0; data.options.training && e < 11; ++e)
          z[e] += (std::log1p(std::exp(raw[token * 11 + e])) + 0.01) * data.draws(token).normal(e);
        return oracle::softmax_of_top(z, 3);
      };
    };
    check_gate(data, gates::noisy_top_k{noise_logits.matrix(11), noise_gradient.matrix(11)},
               rule_with(widened(noise)));
    const reals expected = oracle::finite_differences(widened(noise), [&](const reals& raw) {
      return weighted_sum(expected_choices(data, widened(data.logits), rule_with(raw)).weights,
                          normals(30, 99));
    });
    EXPECT_TRUE(all_close(noise_gradient.read(), expected, 1e-4));
  }
}

TEST_F(Gates, GShardDropsSecondChoicesOnlyInTraining) {
  for (const sample& data : {sample::random(30, 7, 2), sample::random(30, 7, 2).in_training()}) {
    check_gate(data, gates::gshard{}, [&](std::int64_t token, const reals& z) {
      const oracle::choices own = oracle::softmax_of_top(z, 2);
      const bool survives = !data.options.training || data.draws(token).uniform(0) < 2 * own.weights[1];
      return survives ? own : oracle::choices{{own.ids[0], no_expert}, {own.weights[0], 0}};
    });
  }
  sample alike{1000, 2, 2, std::vector<float>(2000)};
  for (int token = 0; token < 1000; ++token) alike.logits[2 * token] = std::log(4.0F);  // weights 0.8 and 0.2
  EXPECT_NEAR(std::ranges::count(staged(alike.in_training()).run(gates::gshard{}).ids.read(), 1), 400, 60);
}

TEST_F(Gates, SwitchJittersOnlyInTraining) {
  for (const sample& data : {sample::random(10, 20, 1), sample::random(10, 20, 1).in_training()}) {
    check_gate(data, gates::switch_top_1{0.5F}, [&](std::int64_t token, reals z) {
      for (int e = 0; data.options.training && e < 20; ++e) z[e] += data.draws(token).uniform(e) - 0.5;
      return oracle::top_k({}, {}, z, 1);
    });
  }
}

TEST_F(Gates, DrawsFollowSeedStepAndGlobalToken) {
  const sample data = sample::random(20, 8, 1).in_training();
  const gates::switch_top_1 gate{1};
  const std::vector<float> whole = staged(data).run(gate).weights.read();
  EXPECT_EQ(staged(data.slice(12, 8)).run(gate).weights.read(),
            std::vector<float>(whole.begin() + 12, whole.end()));
  staged batch(data);
  batch.options.step -= 2;
  EXPECT_NE(batch.run(gate).weights.read(), whole);
  const array<std::int64_t> offset(batch.exec, std::vector<std::int64_t>{2});
  batch.options.step_offset = offset.data();
  EXPECT_EQ(batch.run(gate).weights.read(), whole);
  ++batch.options.seed;
  EXPECT_NE(batch.run(gate).weights.read(), whole);
}

TEST_F(Gates, TopologyAwareLetsOnlyItsShareLeave) {
  const sample data = sample::random(47, 8, 2);  // 40 real tokens
  const executor exec = make_executor();
  const array<std::int32_t> on_node(exec, indices{0, 0, 0, 0, 1, 1, 1, 1});
  check_gate(data, gates::topology_aware{0.95, on_node.view()},
             [](std::int64_t, const reals& z) { return oracle::softmax_of_top(z, 2); });

  reals leaving(47, -HUGE_VAL);
  for (int token = 0; token < 47; ++token) {
    const int best = oracle::top(data.row(token), 1)[0];
    if (data.mask[token] != 0 && best < 4) leaving[token] = data.row(token)[best];
  }
  const indices allowed = oracle::top(leaving, 6);
  check_gate(data, gates::topology_aware{0.15, on_node.view()}, [&](std::int64_t token, const reals& z) {
    indices ids = oracle::top(oracle::part(z, 4, 4), 2);
    ids = {ids[0] + 4, std::ranges::count(allowed, token) > 0 ? oracle::top(z, 1)[0] : ids[1] + 4};
    return oracle::choices{ids, oracle::softmax(oracle::pick(z, ids))};
  });
}

TEST_F(Gates, IdsThatHaveLostAChoiceGiveSwipeNoPlausibleGradient) {
  const staged batch(sample{2, 2, 2, {1, 0, 1, 0}});
  upload(batch.exec, batch.run(gates::swipe{}).ids.data(), {no_expert, no_expert, 0, no_expert});
  const auto backward = [&] {
    route_backward(batch.exec, gates::swipe{}, batch.logits, batch.choices, batch.choices.weights,
                   batch.logits_gradient());
  };
  if (on_gpu) {
    backward();
    EXPECT_TRUE(all_close(batch.gradient.read(), {0, 0, NAN, NAN}));
  } else {
    EXPECT_TRUE(refuses({"token 1", "before apply_capacity"}, backward));
  }
}

TEST_F(Gates, EachExpertChoosesItsBestTokens) {
  for (const int k : {6, 2}) {
    const sample data = sample::random(25, 6, k);
    std::vector<indices> takers(25);
    for (int e = 0; e < 6; ++e) {
      reals offers;
      for (int token = 0; token < 25; ++token)
        offers.push_back(data.mask[token] != 0 ? oracle::softmax(data.row(token))[e] : -1);
      for (const int token : oracle::top(offers, 9)) takers[token].push_back(e);  // ceil(25 * 2 / 6)
    }
    check_gate(data, gates::expert_choice{2}, [&](std::int64_t token, const reals& z) {
      const reals p = oracle::pick(oracle::softmax(z), takers[token]);
      oracle::choices own;
      for (const int place : oracle::top(p, std::ssize(p))) {
        own.ids.push_back(takers[token][place]);
        own.weights.push_back(p[place]);
      }
      own.ids.resize(k, no_expert);
      own.weights.resize(k);
      return own;
    });
  }
}

TEST_F(Gates, BadOptionsAreNamed) {
  const staged batch(sample::random(4, 8, 3).in_training());
  EXPECT_TRUE(refuses({"is 3", "divide the 8"}, [&] { batch.run(gates::k_top_1{}); }));
  EXPECT_TRUE(refuses({"is 3", "only 2 experts"}, [&] { batch.run(gates::sam{4}); }));
  EXPECT_TRUE(refuses({"GShard gate needs 2"}, [&] { batch.run(gates::gshard{}); }));
  EXPECT_TRUE(refuses({"Switch gate needs 1"}, [&] { batch.run(gates::switch_top_1{}); }));
  EXPECT_TRUE(refuses({"balanced gate needs 1"}, [&] { batch.run(gates::balanced{}); }));
  EXPECT_TRUE(refuses({"temperature is 0"}, [&] { batch.run(gates::dense_to_sparse{0}); }));
  EXPECT_TRUE(refuses({"factor is 0"}, [&] { batch.run(gates::expert_choice{0}); }));
  EXPECT_TRUE(refuses({"noise_logits has the shape [0, 0]"}, [&] { batch.run(gates::noisy_top_k{}); }));
  EXPECT_TRUE(refuses({"token_ids has 0"}, [&] { batch.run(gates::hash{}); }));
  EXPECT_TRUE(
      refuses({"share is 2"}, [&] { staged(sample::random(4, 8, 2)).run(gates::topology_aware{2}); }));
  EXPECT_EQ(batch.ids.read(), indices(12, 77));
}

}  // namespace
}  // namespace hmoe::test
