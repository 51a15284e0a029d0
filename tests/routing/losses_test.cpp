#include "routing/batch.hpp"

namespace hmoe::test {
namespace {

using Losses = on_device;

using batch_loss = std::function<double(const reals& logits)>;

/// Calls `use(token, logits)` on each real token.
void for_real_tokens(const sample& data, const reals& logits,
                     const std::function<void(std::int64_t, const reals&)>& use) {
  for (std::int64_t token = 0; token < data.tokens; ++token) {
    if (data.mask[token] != 0) use(token, oracle::part(logits, token * data.experts, data.experts));
  }
}

/// What a gradient that starts at 1 becomes with a coefficient of 3.
reals added_gradient(const std::vector<float>& at, const batch_loss& expected) {
  return oracle::transformed(oracle::finite_differences(widened(at), expected),
                             [](double g) { return 1 + 3 * g; });
}

template <class Loss>
void check_loss(const staged& batch, const sample& data, const Loss& loss, const batch_loss& expected) {
  EXPECT_TRUE(all_close({batch.loss(loss)}, {expected(widened(data.logits))}));
  loss_backward(batch.exec, loss, batch.logits, batch.choices, 3, batch.logits_gradient(), batch.options);
  EXPECT_TRUE(all_close(batch.gradient.read(), added_gradient(data.logits, expected)));
}

/// For 10 experts and 3 choices.
void check_balance(const sample& data) {
  const auto tokens = static_cast<double>(data.real_tokens());
  for (const balance_formula formula :
       {balance_formula::all_choices, balance_formula::all_choices_times_k, balance_formula::first_choice}) {
    for (const score_function score :
         {score_function::softmax, score_function::sigmoid, score_function::sqrt_softplus}) {
      check_loss(staged(data), data, losses::balance{formula, score}, [&](const reals& logits) {
        reals mean(10);
        reals picks(10);
        for_real_tokens(data, logits, [&](std::int64_t, const reals& z) {
          const reals p = oracle::normalized(oracle::scores(score, z));
          for (int e = 0; e < 10; ++e) mean[e] += p[e] / tokens;
          for (const int e : oracle::top(z, formula == balance_formula::first_choice ? 1 : 3)) ++picks[e];
        });
        return 10 * std::inner_product(mean.begin(), mean.end(), picks.begin(), 0.0) / tokens /
               (formula == balance_formula::all_choices ? 3 : 1);
      });
    }
  }
}

TEST_F(Losses, BalanceAndItsGradientMatchTheFormulas) { check_balance(sample::random(12, 10, 3)); }

TEST_F(Losses, BalanceHoldsWhereSigmoidsUnderflow) {
  sample data = sample::random(5, 10, 3);
  const std::vector<float> shifts{-18, -87, -100, 0, -400};
  for (int i = 0; i < 50; ++i) data.logits[i] += shifts[i / 10];
  check_balance(data);
}

/// Each expert's picks among the real tokens' first `picks` ids, and then the number of those tokens.
std::vector<std::int64_t> counts_of(const sample& data, const indices& ids, std::int64_t picks) {
  std::vector<std::int64_t> counts(data.experts + 1);
  for (std::int64_t i = 0; i < std::ssize(ids); ++i) {
    if (data.mask[i / data.k] != 0 && i % data.k < picks && ids[i] >= 0 && ids[i] < data.experts)
      ++counts[ids[i]];
  }
  counts.back() = data.real_tokens();
  return counts;
}

batch_loss balance_of(const sample& data, const std::vector<std::int64_t>& counts, std::int64_t picks) {
  return [=](const reals& logits) {
    double sum = 0;
    for_real_tokens(data, logits, [&](std::int64_t, const reals& z) {
      const reals p = oracle::softmax(z);
      sum += std::inner_product(p.begin(), p.end(), counts.begin(), 0.0);
    });
    return sum * static_cast<double>(data.experts) /
           static_cast<double>(data.real_tokens() * counts.back() * picks);
  };
}

TEST_F(Losses, BalanceCountsTheRoutedIds) {
  const sample data = sample::random(12, 10, 3);
  indices ids;
  for (int i = 0; i < 36; ++i) ids.push_back(i * i % 13 - 1);  // from -1 to past the last expert
  for (const auto& [formula, picks] :
       {std::pair{balance_formula::all_choices, 3}, {balance_formula::first_choice, 1}}) {
    const staged batch(data);
    const array<std::int32_t> routed(batch.exec, ids);
    check_loss(batch, data, losses::balance{.formula = formula, .routed_ids = routed.matrix(3)},
               balance_of(data, counts_of(data, ids, picks), picks));
  }
}

TEST_F(Losses, BalanceRunsItsCountsOverMicroBatches) {
  std::vector<std::int64_t> expected(11);
  for (const unsigned step : {1, 2, 3}) {
    const sample data = sample::random(5 * std::int64_t{step}, 10, 3, step);
    const staged batch(data);
    const array<std::int64_t> earlier(batch.exec, expected);
    const array<std::int64_t> running(batch.exec, 11);
    const indices ids = expected_choices(data, widened(data.logits), [](std::int64_t, const reals& z) {
                          return oracle::softmax_of_top(z, 3);
                        }).ids;
    std::ranges::transform(expected, counts_of(data, ids, 3), expected.begin(), std::plus{});
    losses::balance loss{.running_counts = running.view()};
    if (step > 1) loss.earlier_counts = earlier.view();
    check_loss(batch, data, loss, balance_of(data, expected, 3));
    EXPECT_EQ(running.read(), expected);
  }
}

TEST_F(Losses, BalanceRefusesBadCountsAndCarriesAFailureOn) {
  const staged batch(sample::random(4, 2, 1));
  const array<std::int64_t> failed(batch.exec, std::vector<std::int64_t>(3, -1));
  const array<std::int64_t> running(batch.exec, 3);
  const auto refused = [&](const char* phrase, const losses::balance& loss) {
    return refuses({phrase}, [&] { batch.loss(loss); });
  };
  EXPECT_TRUE(refused("routed_ids has the shape [2, 2]", {.routed_ids = batch.ids.matrix(2)}));
  EXPECT_TRUE(refused("it must have 3", {.running_counts = running.view().slice(0, 2)}));
  EXPECT_TRUE(refused("overlap", {.earlier_counts = running.view(), .running_counts = running.view()}));
  EXPECT_TRUE(std::isnan(
      batch.loss(losses::balance{.earlier_counts = failed.view(), .running_counts = running.view()})));
  EXPECT_EQ(running.read(), failed.read());
}

TEST_F(Losses, ZAndItsGradientMatchTheFormula) {
  for (const sample& data :
       {sample::random(12, 10, 1), sample::random(2, 270, 1), sample::random(1, 520, 1)}) {
    check_loss(staged(data), data, losses::z{}, [&](const reals& logits) {
      double sum = 0;
      for_real_tokens(data, logits, [&](std::int64_t, const reals& z) {
        sum += std::pow(std::log(oracle::total(oracle::transformed(z, [](double x) { return std::exp(x); }))),
                        2);
      });
      return sum / static_cast<double>(data.real_tokens());
    });
  }
}

TEST_F(Losses, ZSpansTheRangeOfFloats) {
  EXPECT_FLOAT_EQ(staged(sample{2, 1, 1, {3e15F, 4e15F}}).loss(losses::z{}), 12.5e30F);
  EXPECT_FLOAT_EQ(staged(sample{2, 1, 1, {3e-15F, -4e-15F}}).loss(losses::z{}), 12.5e-30F);
  EXPECT_EQ(staged(sample{2, 1, 1, {1, HUGE_VALF}}).loss(losses::z{}), HUGE_VALF);
  EXPECT_EQ(staged(sample{2, 1, 1, {2, -HUGE_VALF}}).loss(losses::z{}), 2);
}

TEST_F(Losses, AlignmentAndItsGradientMatchTheFormula) {
  const sample data = sample::random(12, 12, 2);
  check_loss(staged(data), data, losses::alignment{{.groups = 3}}, [&](const reals& logits) {
    double sum = 0;
    for_real_tokens(data, logits, [&](std::int64_t, const reals& z) {
      const oracle::choices own = oracle::sam(3, z, 2);
      const reals p = oracle::softmax(z);
      for (int e = 0; e < 12; ++e) sum += e / 4 == own.ids[0] / 4 ? 0 : std::max(0.0, p[e] - own.weights[1]);
    });
    return sum;
  });
}

double squared_variation(const reals& values) {
  const auto count = static_cast<double>(values.size());
  const double mean = oracle::total(values) / count;
  return oracle::total(oracle::transformed(values, [mean](double x) { return (x - mean) * (x - mean); })) /
         (count - 1) / (mean * mean);
}

double importance_and_load(const sample& data, const reals& logits, const reals& noise_logits) {
  reals importance(data.experts);
  reals load(data.experts);
  for_real_tokens(data, logits, [&](std::int64_t token, const reals& z) {
    const reals spread = oracle::transformed(oracle::part(noise_logits, token * data.experts, data.experts),
                                             [](double raw) { return std::log1p(std::exp(raw)) + 0.01; });
    reals noisy = z;
    for (int e = 0; data.options.training && e < data.experts; ++e)
      noisy[e] += spread[e] * data.draws(token).normal(e);
    const oracle::choices own = oracle::softmax_of_top(noisy, data.k);
    for (int j = 0; j < data.k; ++j) importance[own.ids[j]] += own.weights[j];
    const reals bars = oracle::pick(noisy, oracle::top(noisy, data.k + 1));
    for (int e = 0; e < data.experts; ++e) {
      const auto picked = std::ranges::count(own.ids, e);
      load[e] += data.options.training
                     ? std::erfc((bars[data.k - 1 + picked] - z[e]) / spread[e] / std::sqrt(2.0)) / 2
                     : static_cast<double>(picked);
    }
  });
  return squared_variation(importance) + squared_variation(load);
}

TEST_F(Losses, ImportanceAndLoadAndBothGradientsMatchTheFormula) {
  for (const sample& data : {sample::random(12, 9, 2), sample::random(12, 9, 2).in_training(),
                             sample::random(3, 40, 32).in_training()}) {
    const staged batch(data);
    const std::vector<float> noise = normals(data.tokens * data.experts, 4);
    const array<float> noise_logits(batch.exec, noise);
    const array<float> noise_gradient(batch.exec, std::vector<float>(noise.size(), 1));
    check_loss(
        batch, data,
        losses::importance_and_load{{noise_logits.matrix(data.experts), noise_gradient.matrix(data.experts)}},
        [&](const reals& logits) { return importance_and_load(data, logits, widened(noise)); });
    EXPECT_TRUE(all_close(noise_gradient.read(), added_gradient(noise, [&](const reals& raw) {
                            return importance_and_load(data, widened(data.logits), raw);
                          })));
  }
}

}  // namespace
}  // namespace hmoe::test
