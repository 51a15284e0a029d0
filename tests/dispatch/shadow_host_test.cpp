#include <gtest/gtest.h>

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

std::vector<std::int32_t> experts_on_every_rank(const std::vector<double>& loads, int ranks,
                                                const shadow_options& options) {
  const placement table = shadowed_placement(loads, placement::even(std::ssize(loads), ranks), options);
  std::vector<std::int32_t> experts;
  for (std::int32_t expert = 0; expert < table.experts(); ++expert) {
    if (table.replicas_of(expert) == ranks) experts.push_back(expert);
  }
  return experts;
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
  EXPECT_TRUE(experts_on_every_rank({19, 0}, 2, round_costs).empty());
  EXPECT_EQ(experts_on_every_rank({21, 0}, 2, round_costs), std::vector{0});
}

TEST(Shadow, ChargesTheElementSize) {
  // A row now takes 6 + 8 seconds and a shadow 200, so the saving must pass 14.3 rows.
  shadow_options options = round_costs;
  options.element_bytes = 4;
  EXPECT_TRUE(experts_on_every_rank({28, 0}, 2, options).empty());
  EXPECT_EQ(experts_on_every_rank({29, 0}, 2, options), std::vector{0});
}

TEST(Shadow, ChargesNoBackwardPassInInference) {
  // A row takes 2 + 2 seconds and a shadow 50: 12.5 rows.
  shadow_options options = round_costs;
  options.training = false;
  EXPECT_TRUE(experts_on_every_rank({24, 0}, 2, options).empty());
  EXPECT_EQ(experts_on_every_rank({26, 0}, 2, options), std::vector{0});
}

TEST(Shadow, TakesAnExpertsWorkAsGiven) {
  // A row takes 96 + 4 seconds, as much as a shadow.
  shadow_options options = round_costs;
  options.flops_per_row = 3200;
  EXPECT_EQ(experts_on_every_rank({3, 0}, 2, options), std::vector{0});
}

TEST(Shadow, LooksPastTwoEquallyHotExperts) {
  const std::vector<double> loads{1, 1000, 1, 1000};
  EXPECT_EQ(experts_on_every_rank(loads, 4, round_costs), (std::vector{1, 3}));
  shadow_options one_slot = round_costs;
  one_slot.max_shadows = 1;
  EXPECT_TRUE(experts_on_every_rank(loads, 4, one_slot).empty());
}

TEST(Shadow, RelievesTheBusiestRankRatherThanTheHottestExpert) {
  // Expert 0 is the hottest, but its rank has 500 rows, and rank 1 has 850.
  shadow_options one_slot = round_costs;
  one_slot.max_shadows = 1;
  EXPECT_EQ(experts_on_every_rank({500, 0, 400, 450, 0, 0, 0, 0}, 4, one_slot), std::vector{3});
}

TEST(Shadow, AppendsToEachRanksOwnSlots) {
  const placement base(4, {{3, 1}, {2}, {}, {0, 3}});
  EXPECT_EQ(shadowed_placement(std::vector{1.0, 1.0, 900.0, 1000.0}, base, round_costs),
            placement(4, {{3, 1, 2}, {2, 3}, {2, 3}, {0, 3, 2}}));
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
  EXPECT_TRUE(refuses({"hidden is 0"}, [&] { shadowed_placement(loads, base, {}); }));
  EXPECT_TRUE(refuses({"2 loads", "3 experts"},
                      [&] { shadowed_placement(loads, placement::even(3, 2), round_costs); }));
}

}  // namespace
}  // namespace hmoe::test
