// Where the balancer puts an expert's replicas, and how few weights a rebalance moves.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <random>
#include <set>
#include <vector>

#include <hmoe/dispatch/balance.hpp>
#include <hmoe/dispatch/membership.hpp>

#include "support/errors.hpp"

namespace hmoe::test {
namespace {

std::vector<double> lognormal_loads(int experts, unsigned seed, double sigma = 1) {
  std::mt19937 random(seed);
  std::vector<double> loads(experts);
  for (double& load : loads) load = std::lognormal_distribution<double>(0, sigma)(random);
  return loads;
}

double busiest(const std::vector<double>& loads, const placement& table) {
  return std::ranges::max(rank_loads(loads, table));
}

std::set<int> ranks_holding(const placement& table, int expert) {
  std::set<int> ranks;
  for (int rank = 0; rank < table.ranks(); ++rank) {
    if (std::ranges::count(table.experts_of(rank), expert) > 0) ranks.insert(rank);
  }
  return ranks;
}

bool has_a_repeat(const placement& table) {
  for (int expert = 0; expert < table.experts(); ++expert) {
    if (std::ssize(ranks_holding(table, expert)) != table.replicas_of(expert)) return true;
  }
  return false;
}

void expect_spread(const placement& table, const topology& nodes, int min_replicas) {
  for (int expert = 0; expert < table.experts(); ++expert) {
    std::set<int> its_nodes;
    for (const int rank : ranks_holding(table, expert)) its_nodes.insert(nodes.node_of(rank));
    EXPECT_GE(std::ssize(ranks_holding(table, expert)), min_replicas) << "expert " << expert;
    EXPECT_GE(std::ssize(its_nodes), std::min(min_replicas, nodes.nodes())) << "expert " << expert;
  }
}

/// The lowest peak of all tables that give each rank a set of `each` experts. `sets` are bit masks.
double best_without_repeats(const std::vector<double>& loads, int ranks, int each,
                            std::vector<unsigned> sets = {}) {
  const int experts = static_cast<int>(loads.size());
  if (std::ssize(sets) < ranks) {
    double best = INFINITY;
    for (sets.push_back(sets.empty() ? 0 : sets.back()); sets.back() < 1U << experts; ++sets.back()) {
      if (std::popcount(sets.back()) == each)
        best = std::min(best, best_without_repeats(loads, ranks, each, sets));
    }
    return best;
  }
  std::vector<double> sums(ranks);
  for (int expert = 0; expert < experts; ++expert) {
    int replicas = 0;
    for (const unsigned set : sets) replicas += static_cast<int>(set >> expert & 1);
    if (replicas == 0) return INFINITY;
    for (int rank = 0; rank < ranks; ++rank)
      sums[rank] += (sets[rank] >> expert & 1) * loads[expert] / replicas;
  }
  return std::ranges::max(sums);
}

TEST(ReplicaSpread, NoRankRepeatsAnExpertOfALargeLayer) {
  const topology nodes = topology::from_sizes({8, 8, 8, 8});
  for (unsigned seed = 0; seed < 20; ++seed) {
    const std::int64_t groups = seed % 4 == 0 ? 1 : 8;
    EXPECT_FALSE(
        has_a_repeat(balanced_placement(lognormal_loads(256, seed), nodes, {.slots = 288, .groups = groups})))
        << "seed " << seed;
  }
}

TEST(ReplicaSpread, ARepeatBeatsEveryTableWithoutOne) {
  std::mt19937 random(3);
  const auto from = [&](int least, int most) {
    return least + static_cast<int>(random() % (most - least + 1));
  };
  int repeats = 0;
  for (int trial = 0; trial < 400; ++trial) {
    const int ranks = from(2, 4), each = from(2, 3), experts = from(each, std::min(6, ranks * each));
    std::vector<double> loads = lognormal_loads(experts, trial);
    // Small integers make ties and zeros.
    for (double& load : loads) load = trial % 2 == 0 ? std::floor(3 * load) : load;
    const topology nodes =
        topology::from_sizes(trial % 3 == 0 ? std::vector{1, ranks - 1} : std::vector{ranks});
    const placement table = balanced_placement(loads, nodes, {.slots = ranks * each, .groups = 1});
    if (!has_a_repeat(table)) continue;
    ++repeats;
    EXPECT_LT(busiest(loads, table), best_without_repeats(loads, ranks, each)) << "trial " << trial;
  }
  EXPECT_GT(repeats, 0);
}

TEST(ReplicaSpread, AnExpertWithAllTheLoadGetsOneSlotOnEachRank) {
  const placement table =
      balanced_placement(std::vector{9.0, 0.0, 0.0, 0.0}, topology::from_sizes({3}), {.slots = 9});
  EXPECT_EQ(table.replicas_of(0), 3);
  EXPECT_FALSE(has_a_repeat(table));
}

TEST(ReplicaSpread, RowsThatStayInTheirNodeAreEvenToo) {
  constexpr int experts = 32, node_size = 4;
  const topology nodes = topology::from_sizes({node_size, node_size});
  for (unsigned seed = 0; seed < 10; ++seed) {
    const std::vector<double> loads = lognormal_loads(experts, seed, 0.6);
    const placement table = balanced_placement(loads, nodes, {.slots = experts + 16});
    std::vector<double> rows(nodes.ranks());
    for (int expert = 0; expert < experts; ++expert) {
      for (int node = 0; node < 2; ++node) {
        std::set<int> takers = ranks_holding(table, expert);
        const auto far = [&](int rank) { return nodes.node_of(rank) != node; };
        if (!std::ranges::all_of(takers, far)) std::erase_if(takers, far);
        for (const int rank : takers) rows[rank] += loads[expert] / 2 / static_cast<double>(takers.size());
      }
    }
    EXPECT_LT(std::ranges::max(rows), 1.1 * std::accumulate(rows.begin(), rows.end(), 0.0) / nodes.ranks())
        << seed;
  }
}

TEST(ReplicaSpread, ATableForPlansAloneLeavesMoreExpertsOnBothNodes) {
  const topology nodes = topology::from_sizes({4, 4});
  const auto on_both_nodes = [&](bool planned_only) {
    int count = 0;
    for (unsigned seed = 0; seed < 5; ++seed) {
      const placement table =
          balanced_placement(lognormal_loads(32, seed), nodes, {.slots = 48, .planned_only = planned_only});
      for (int expert = 0; expert < table.experts(); ++expert) {
        const std::set<int> ranks = ranks_holding(table, expert);
        count += nodes.node_of(*ranks.begin()) != nodes.node_of(*ranks.rbegin());
      }
    }
    return count;
  };
  EXPECT_GT(on_both_nodes(true), on_both_nodes(false));
}

TEST(ReplicaSpread, MinReplicasHoldsOnAnyNodes) {
  std::mt19937 random(4);
  const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
  for (int trial = 0; trial < 150; ++trial) {
    SCOPED_TRACE(trial);
    std::vector<int> labels(1 + up_to(7));
    for (int& label : labels) label = up_to(1 + trial % 4);
    const topology nodes = topology::from_labels(labels);
    const int experts = up_to(12), min_replicas = std::min(1 + up_to(2), nodes.ranks());
    const std::vector<double> loads = lognormal_loads(experts, trial, 2);
    balance_options options{.groups = experts, .min_replicas = min_replicas};
    options.slots = std::ssize(balanced_placement(loads, nodes, options).slots()) + trial % 3 * nodes.ranks();
    const placement table = balanced_placement(loads, nodes, options);
    const placement mended =
        rebalanced_placement(loads, nodes, placement::even(experts, nodes.ranks()), options);
    for (const placement* const made : {&table, &mended}) {
      EXPECT_EQ(std::ssize(made->slots()), options.slots);
      expect_spread(*made, nodes, min_replicas);
      EXPECT_EQ(has_a_repeat(*made), options.slots > experts * nodes.ranks());
    }
  }
}

TEST(ReplicaSpread, TwoReplicasOnTwoNodesAreStillEven) {
  const std::vector<double> loads = lognormal_loads(64, 5, 0.5);
  const topology nodes = topology::from_sizes({4, 4});
  const placement table = balanced_placement(loads, nodes, {.slots = 128, .min_replicas = 2});
  expect_spread(table, nodes, 2);
  EXPECT_LT(busiest(loads, table), 1.02 * std::accumulate(loads.begin(), loads.end(), 0.0) / nodes.ranks());
}

TEST(ReplicaSpread, RefusesWhatCannotBeSpread) {
  const std::vector<double> loads(8, 1);
  const topology uneven = topology::from_sizes({3, 1});
  const auto with = [&](balance_options options) {
    return [&, options] { balanced_placement(loads, uneven, options); };
  };
  EXPECT_TRUE(refuses({"min_replicas is 5", "to 4"}, with({.min_replicas = 5})));
  EXPECT_TRUE(refuses({"min_replicas is 0"}, with({.min_replicas = 0})));
  EXPECT_TRUE(refuses({"slots is 15", "from 16"}, with({.slots = 15, .min_replicas = 2})));
  EXPECT_TRUE(refuses({"on 2 nodes", "give 32 slots"}, with({.slots = 16, .min_replicas = 2})));
  EXPECT_TRUE(refuses({"tolerance is -1"}, with({.tolerance = -1})));
  EXPECT_TRUE(refuses({"8 experts on 3 ranks", "4 ranks"},
                      [&] { rebalanced_placement(loads, uneven, placement::even(8, 3)); }));
}

TEST(Rebalance, CountsTheExpertsThatARankLacks) {
  EXPECT_EQ(experts_to_move({3, {{0, 1}, {2}}}, {3, {{1, 2, 0}, {0, 2}}}), 2);
  EXPECT_TRUE(
      refuses({"on 2 ranks", "on 3"}, [] { experts_to_move(placement::even(3, 2), placement::even(3, 3)); }));
}

TEST(Rebalance, FollowsADriftWithFewMovesAndLeavesTheRestInPlace) {
  constexpr int experts = 64;
  const topology nodes = topology::from_sizes({4, 4});
  for (const balance_options options :
       {balance_options{.slots = 80}, balance_options{.slots = 80, .groups = 2},
        balance_options{.slots = 144, .min_replicas = 2}}) {
    std::vector<double> loads = lognormal_loads(experts, 6);
    const placement current = balanced_placement(loads, nodes, options);
    EXPECT_EQ(rebalanced_placement(loads, nodes, current, options), current);

    const std::vector<double> drift = lognormal_loads(experts, 7, 0.3);
    for (int expert = 0; expert < experts; ++expert) loads[expert] *= drift[expert];
    const placement fresh = balanced_placement(loads, nodes, options);
    const placement next = rebalanced_placement(loads, nodes, current, options);
    const double allowed = (1 + options.tolerance) * busiest(loads, fresh);
    ASSERT_GT(busiest(loads, current), allowed);
    EXPECT_LE(busiest(loads, next), allowed);
    EXPECT_LT(3 * experts_to_move(current, next), experts_to_move(current, fresh));
    expect_spread(next, nodes, static_cast<int>(options.min_replicas));
    EXPECT_FALSE(has_a_repeat(next));
    int changed = 0;
    for (int slot = 0; slot < options.slots; ++slot) changed += next.slots()[slot] != current.slots()[slot];
    EXPECT_EQ(changed, experts_to_move(current, next));
  }
}

TEST(Rebalance, GathersGroupsThatTheCurrentTableSplits) {
  const placement next = rebalanced_placement(std::vector<double>(8, 1), topology::from_sizes({1, 1}),
                                              {8, {{4, 5, 6, 0}, {7, 1, 2, 3}}}, {.groups = 2});
  EXPECT_EQ(next, placement(8, {{4, 5, 6, 7}, {0, 1, 2, 3}}));
}

TEST(Rebalance, ANewRankTakesOverWhatALostOneHeld) {
  const std::vector<double> loads(16, 1);
  const topology nodes = topology::from_sizes({2, 2});
  const placement whole = balanced_placement(loads, nodes, {.min_replicas = 2});
  const placement joined = placement_with(placement_without(whole, {3}), 1);
  const placement next = rebalanced_placement(loads, nodes, joined, {.min_replicas = 2});
  expect_spread(next, nodes, 2);
  EXPECT_EQ(experts_to_move(joined, next), 8);
}

TEST(Membership, SurvivorsKeepTheirSlotsAndNodes) {
  const placement table(3, {{0, 1}, {2, 0}, {}, {1, 2}});
  EXPECT_EQ(placement_without(table, {0}), placement(3, {{2, 0}, {}, {1, 2}}));
  EXPECT_EQ(placement_without(table, {2, 1, 2}), placement(3, {{0, 1}, {1, 2}}));
  EXPECT_EQ(placement_without(table, {}), table);
  EXPECT_EQ(placement_with(table, 1), placement(3, {{0, 1}, {2, 0}, {}, {1, 2}, {}}));
  const topology left = topology_without(topology::from_names({"a", "b", "c", "b"}), {0});
  EXPECT_EQ(left.nodes(), 2);
  EXPECT_EQ(left.name_of(0), "b");
  EXPECT_EQ(left.node_of(2), 0);
}

TEST(Membership, LostExpertsAreNamed) {
  const placement table = placement::even(12, 4);
  EXPECT_TRUE(refuses({"no replica of experts 0-2 and 6-8"}, [&] { placement_without(table, {0, 2}); }));
  EXPECT_TRUE(refuses({"a lost rank is 4"}, [&] { placement_without(table, {4}); }));
  EXPECT_TRUE(refuses({"all 4 ranks"}, [&] { placement_without(table, {0, 1, 2, 3}); }));
  EXPECT_TRUE(refuses({"new_ranks is -1"}, [&] { placement_with(table, -1); }));
}

}  // namespace
}  // namespace hmoe::test
