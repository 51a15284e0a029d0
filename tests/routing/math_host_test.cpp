#include <hmoe/detail/routing/math.hpp>

#include "routing/batch.hpp"

namespace hmoe::test {
namespace {

TEST(GateMath, AgreesWithTheCLibrary) {
  for (int step = -8600; step <= 8600; ++step) {
    const float x = static_cast<float>(step) / 100;
    const double exact = x;
    ASSERT_NEAR(detail::exp_nonpositive(-std::abs(x)) / std::exp(-std::abs(exact)), 1, 3e-7) << x;
    ASSERT_NEAR(detail::sigmoid(x) / oracle::sigmoid(exact), 1, 5e-7) << x;
    ASSERT_NEAR(detail::softplus(x, detail::decay(x)) / std::log1p(std::exp(exact)), 1, 5e-7) << x;
    const float root = detail::sqrt_softplus(x, detail::decay(detail::sqrt_softplus_exponent(x)));
    ASSERT_NEAR(root / std::sqrt(std::log1p(std::exp(exact))), 1, 5e-7) << x;
    ASSERT_NEAR(-detail::minus_log(std::exp(x)), std::log(double{std::exp(x)}), 3e-7 * std::abs(exact)) << x;
    ASSERT_NEAR(detail::normal_below(x), std::erfc(-exact / std::sqrt(2.0)) / 2, 4e-7) << x;
  }
}

/// Kolmogorov and Smirnov's test at the 0.1% level, and no correlation between neighbouring draws or tokens.
void check_distribution(const std::function<float(const detail::token_draws&, int)>& draw,
                        const std::function<double(double)>& below) {
  constexpr int tokens = 500;
  constexpr int each = 200;
  constexpr double count = tokens * each;
  reals quantiles;
  for (int token = 0; token < tokens; ++token) {
    for (int i = 0; i < each; ++i) quantiles.push_back(below(draw(detail::token_draws(1, 2, token), i)));
  }
  for (const int lag : {1, each}) {
    double product = 0;
    for (int i = lag; i < count; ++i) product += 12 * (quantiles[i] - 0.5) * (quantiles[i - lag] - 0.5);
    EXPECT_LT(std::abs(product), 4 * std::sqrt(count));
  }
  std::ranges::sort(quantiles);
  for (int i = 0; i < count; ++i) ASSERT_NEAR(quantiles[i], i / count, 1.95 / std::sqrt(count));
}

TEST(GateMath, DrawsHaveTheirDistributions) {
  check_distribution([](const auto& draws, int i) { return draws.uniform(i); }, [](double x) { return x; });
  check_distribution([](const auto& draws, int i) { return draws.normal(i); },
                     [](double x) { return std::erfc(-x / std::sqrt(2.0)) / 2; });
  check_distribution([](const auto& draws, int i) { return draws.gumbel(i); },
                     [](double x) { return std::exp(-std::exp(-x)); });
}

}  // namespace
}  // namespace hmoe::test
