#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <numeric>
#include <random>
#include <vector>

#include <hmoe/dispatch/balance.hpp>

#include "support/errors.hpp"

namespace hmoe::test {
namespace {

/// A row takes 3 x 200 / 100 + 4 x 2 x 2 / 4 = 10 seconds, and a shadow 2 x 100 x 2 / 4 = 100: ten rows.
constexpr shadow_options round_costs{.max_shadows = 4,
                                     .hidden = 2,
                                     .expert_parameters = 100,
                                     .element_bytes = 2,
                                     .flops_per_second = 100,
                                     .bytes_per_second = 4};

std::vector<std::int32_t> shadowed_experts(const std::vector<double>& loads, int ranks,
                                           const shadow_options& options) {
  const placement table = shadowed_placement(loads, placement::even(std::ssize(loads), ranks), options);
  std::vector<std::int32_t> experts;
  for (std::int32_t expert = 0; expert < table.experts(); ++expert) {
    if (table.replicas_of(expert) > 1) experts.push_back(expert);
  }
  return experts;
}

/// The busiest rank under the best split: the most that any set of ranks must take, over its size.
double best_busiest(const std::vector<double>& loads, const placement& table) {
  std::vector<unsigned> holders(loads.size());
  for (int rank = 0; rank < table.ranks(); ++rank) {
    for (const std::int32_t expert : table.experts_of(rank)) holders[expert] |= 1U << rank;
  }
  double busiest = 0;
  for (unsigned ranks = 1; ranks < 1U << table.ranks(); ++ranks) {
    double confined = 0;
    for (std::size_t expert = 0; expert < loads.size(); ++expert)
      confined += (holders[expert] & ~ranks) == 0 ? loads[expert] : 0;
    busiest = std::max(busiest, confined / std::popcount(ranks));
  }
  return busiest;
}

TEST(Shadow, PicksNoneWhenTheLoadIsEvenHoweverCheapTheWeights) {
  shadow_options options = round_costs;
  options.expert_parameters = 1;
  options.max_shadows = 8;
  for (const double load : {0.0, 1.0, 1e9}) {
    const placement base = placement::even(8, 4);
    EXPECT_EQ(shadowed_placement(std::vector(8, load), base, options), base);
  }
}

TEST(Shadow, BreaksEvenWhereTheFormulaSays) {
  // On two ranks, shadowing the only loaded expert saves half of its rows.
  EXPECT_TRUE(shadowed_experts({19, 0}, 2, round_costs).empty());
  EXPECT_EQ(shadowed_experts({21, 0}, 2, round_costs), std::vector{0});
}

TEST(Shadow, ChargesTheElementSize) {
  // A row now takes 6 + 8 seconds and a shadow 200, so the saving must pass 14.3 rows.
  shadow_options options = round_costs;
  options.element_bytes = 4;
  EXPECT_TRUE(shadowed_experts({28, 0}, 2, options).empty());
  EXPECT_EQ(shadowed_experts({29, 0}, 2, options), std::vector{0});
}

TEST(Shadow, ChargesNoBackwardPassInInference) {
  // A row takes 2 + 2 seconds and a shadow 50: 12.5 rows.
  shadow_options options = round_costs;
  options.training = false;
  EXPECT_TRUE(shadowed_experts({24, 0}, 2, options).empty());
  EXPECT_EQ(shadowed_experts({26, 0}, 2, options), std::vector{0});
}

TEST(Shadow, TakesAnExpertsWorkAsGiven) {
  // A row takes 96 + 4 seconds, as much as a shadow.
  shadow_options options = round_costs;
  options.flops_per_row = 3200;
  EXPECT_EQ(shadowed_experts({3, 0}, 2, options), std::vector{0});
}

TEST(Shadow, RelievesTwoEquallyBusyRanksWithOneSlotEach) {
  shadow_options one_slot = round_costs;
  one_slot.max_shadows = 1;
  const std::vector<double> loads{1, 1000, 1, 1000};
  const placement table = shadowed_placement(loads, placement::even(4, 4), one_slot);
  EXPECT_EQ(table.slots().size(), 6U);
  EXPECT_EQ(best_busiest(loads, table), 500.5);
  one_slot.max_shadows = 0;
  EXPECT_TRUE(shadowed_experts(loads, 4, one_slot).empty());
}

TEST(Shadow, CopiesOnlyAsFarAsNeeded) {
  // Expert 0 is the hottest, but its rank has only the mean. Rank 1's excess fills rank 3.
  const placement base = placement::even(8, 4);
  EXPECT_EQ(shadowed_placement(std::vector<double>{500, 0, 400, 450, 250, 250, 100, 50}, base, round_costs),
            placement(8, {{0, 1}, {2, 3}, {4, 5}, {6, 7, 3}}));
}

TEST(Shadow, ChargesTheOwnerForEachDoubling) {
  // A second doubling takes the rows from a half to a quarter, and costs ten.
  const placement base = placement::even(4, 4);
  EXPECT_EQ(shadowed_placement(std::vector<double>{36, 0, 0, 0}, base, round_costs).replicas_of(0), 2);
  EXPECT_EQ(shadowed_placement(std::vector<double>{44, 0, 0, 0}, base, round_costs).replicas_of(0), 4);
}

TEST(Shadow, PrefersARankOfTheSameNode) {
  const std::vector<double> loads{1500, 500, 500, 1500};
  shadow_options options = round_costs;
  options.topology = topology::from_labels({0, 0, 1, 1});
  EXPECT_EQ(shadowed_placement(loads, placement::even(4, 4), options),
            placement(4, {{0}, {1, 0}, {2, 3}, {3}}));
  options.topology = topology::from_labels({0, 1, 0, 1});
  EXPECT_EQ(shadowed_placement(loads, placement::even(4, 4), options),
            placement(4, {{0}, {1, 3}, {2, 0}, {3}}));
}

TEST(Shadow, CountsOnTheReplicasThatTheBaseHas) {
  const placement base(3, {{0, 1}, {0, 2}});
  EXPECT_EQ(shadowed_placement(std::vector<double>{1000, 900, 0}, base, round_costs), base);
}

TEST(Shadow, LevelsSkewedLoadsWithFewCopiesAfterEachRanksOwnSlots) {
  constexpr int experts = 32, ranks = 8;
  const placement base = placement::even(experts, ranks);
  std::mt19937 random(1);
  constexpr int trials = 200;
  double busiest_over_mean = 0;
  for (int trial = 0; trial < trials; ++trial) {
    std::vector<double> loads(experts);
    for (double& load : loads) load = 1e4 * std::lognormal_distribution<double>(0, 0.8)(random);
    shadow_options options = round_costs;
    options.max_shadows = 2;
    if (trial % 2 == 1) options.topology = topology::from_sizes({4, 4});
    const placement table = shadowed_placement(loads, base, options);
    busiest_over_mean +=
        best_busiest(loads, table) * ranks / std::reduce(loads.begin(), loads.end()) / trials;
    EXPECT_LE(experts_to_move(base, table), 10) << trial;
    for (int rank = 0; rank < ranks; ++rank) {
      const std::span<const std::int32_t> held = table.experts_of(rank);
      ASSERT_LE(held.size(), 4U + 2U);
      EXPECT_TRUE(std::ranges::equal(held.first(4), base.experts_of(rank)) &&
                  std::ranges::is_sorted(held.subspan(4)));
    }
  }
  EXPECT_LT(busiest_over_mean, 1.01);
}

TEST(Shadow, OneRankHasNothingToGain) {
  const placement base = placement::even(3, 1);
  EXPECT_EQ(shadowed_placement(std::vector{1e6, 1.0, 1.0}, base, round_costs), base);
}

TEST(Shadow, RefusesBadInput) {
  const placement base = placement::even(2, 2);
  const std::vector<double> loads{1, 2};
  shadow_options no_link = round_costs;
  no_link.bytes_per_second = 0;
  EXPECT_TRUE(refuses({"bytes_per_second is 0"}, [&] { shadowed_placement(loads, base, no_link); }));
  shadow_options other_nodes = round_costs;
  other_nodes.topology = topology::from_sizes({3});
  EXPECT_TRUE(refuses({"topology has 3 ranks"}, [&] { shadowed_placement(loads, base, other_nodes); }));
  EXPECT_TRUE(refuses({"hidden is 0"}, [&] { shadowed_placement(loads, base, {}); }));
  EXPECT_TRUE(refuses({"2 loads", "3 experts"},
                      [&] { shadowed_placement(loads, placement::even(3, 2), round_costs); }));
}

}  // namespace
}  // namespace hmoe::test
