#include <gtest/gtest.h>

#include <algorithm>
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

/// EPLB's packing, straight from its definition: the items of each bin.
std::vector<std::vector<int>> eplb_pack(const std::vector<double>& weights, int bins) {
  std::vector<int> order(weights.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return weights[a] > weights[b]; });
  std::vector<std::vector<int>> packed(bins);
  std::vector<double> sums(bins);
  for (const int item : order) {
    int lightest = -1;
    for (int bin = 0; bin < bins; ++bin) {
      if (packed[bin].size() == weights.size() / bins) continue;
      if (lightest < 0 || sums[bin] < sums[lightest]) lightest = bin;
    }
    packed[lightest].push_back(item);
    sums[lightest] += weights[item];
  }
  return packed;
}

double eplb_peak(const std::vector<double>& loads, int slots, int groups, int nodes, int ranks) {
  if (groups % nodes != 0) groups = nodes = 1;
  const int size = static_cast<int>(loads.size()) / groups;
  std::vector<double> group_loads(groups);
  for (int expert = 0; expert < groups * size; ++expert) group_loads[expert / size] += loads[expert];
  double peak = 0;
  for (const std::vector<int>& held : eplb_pack(group_loads, nodes)) {
    std::vector<double> own;
    for (const int group : held) own.insert(own.end(), &loads[group * size], &loads[group * size] + size);
    std::vector<int> replicas(own.size(), 1);
    for (auto used = std::ssize(own); used < slots / nodes; ++used) {
      std::size_t neediest = 0;
      for (std::size_t e = 0; e < own.size(); ++e) {
        if (own[e] / replicas[e] > own[neediest] / replicas[neediest]) neediest = e;
      }
      ++replicas[neediest];
    }
    std::vector<double> shares;
    for (std::size_t e = 0; e < own.size(); ++e)
      shares.insert(shares.end(), replicas[e], own[e] / replicas[e]);
    for (const std::vector<int>& rank : eplb_pack(shares, ranks / nodes)) {
      double sum = 0;
      for (const int slot : rank) sum += shares[slot];
      peak = std::max(peak, sum);
    }
  }
  return peak;
}

double balance_peak(const std::vector<double>& loads, const placement& table) {
  return std::ranges::max(rank_loads(loads, table));
}

bool groups_stay_within_nodes(const placement& table, const topology& nodes, int groups) {
  std::set<std::pair<int, int>> group_and_node;
  for (int rank = 0; rank < table.ranks(); ++rank) {
    for (const int expert : table.experts_of(rank)) {
      group_and_node.emplace(expert / (table.experts() / groups), nodes.node_of(rank));
    }
  }
  return std::ssize(group_and_node) == groups;
}

TEST(Balance, RankLoadsSplitAnExpertEquallyAmongItsSlots) {
  const placement table(3, {{0, 1}, {0, 0, 2}, {}});
  EXPECT_EQ(rank_loads(std::vector{9.0, 1.0, 5.0}, table), (std::vector{4.0, 11.0, 0.0}));
}

TEST(Balance, IsNeverWorseThanEplbAndOftenBetter) {
  constexpr int trials = 120;
  std::mt19937 random(1);
  const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
  int better = 0;
  for (int trial = 0; trial < trials; ++trial) {
    SCOPED_TRACE(trial);
    const int node_count = up_to(3), ranks = node_count * up_to(4);
    const int groups = trial % 3 == 0 ? up_to(5) : node_count * up_to(3);
    const int experts = groups * up_to(5);
    const int slots = ((experts + ranks - 1) / ranks + up_to(3) - 1) * ranks;
    std::vector<double> loads(experts);
    // Small integers make ties and zeros.
    for (double& load : loads) load = trial % 2 == 0 ? up_to(6) - 1 : std::floor(1e4 / up_to(200));

    const topology nodes = topology::from_sizes(std::vector(node_count, ranks / node_count));
    const placement table = balanced_placement(loads, nodes, {.slots = slots, .groups = groups});
    for (int rank = 0; rank < ranks; ++rank) EXPECT_EQ(std::ssize(table.experts_of(rank)), slots / ranks);
    EXPECT_TRUE(groups % node_count != 0 || groups_stay_within_nodes(table, nodes, groups));
    const double reference = eplb_peak(loads, slots, groups, node_count, ranks);
    EXPECT_LE(balance_peak(loads, table), reference * (1 + 1e-12));
    better += balance_peak(loads, table) < reference * 0.999;
  }
  EXPECT_GT(better, trials / 5);
}

TEST(Balance, SwapsWhereGreedyPackingFails) {
  // Heaviest first gives 8 + 5 + 4 against 7 + 6 + 0, but 8 + 7 + 0 equals 6 + 5 + 4.
  const std::vector<double> loads{8, 7, 6, 5, 4, 0};
  EXPECT_EQ(balance_peak(loads, balanced_placement(loads, topology::from_sizes({2}))), 15);
}

TEST(Balance, MovesReplicasWhereGreedyReplicationFails) {
  // Giving the hot expert both spare slots leaves 4 + 4 on one rank; half of each expert on each is even.
  const std::vector<double> loads{12, 2};
  EXPECT_EQ(balanced_placement(loads, topology::from_sizes({2}), {.slots = 4}),
            placement(2, {{0, 1}, {0, 1}}));
}

TEST(Balance, SixteenReplicasFlattenZipfRouting) {
  constexpr int experts = 64, ranks = 8, tokens = 8192;
  std::vector<double> popularity(experts), loads(experts);
  for (int expert = 0; expert < experts; ++expert) popularity[expert] = std::pow(expert + 1, -1.2);
  std::discrete_distribution<int> zipf(popularity.begin(), popularity.end());
  std::mt19937 random(2);
  for (int token = 0; token < tokens; ++token) {
    const int first = zipf(random);
    int second = first;
    while (second == first) second = zipf(random);
    ++loads[first];
    ++loads[second];
  }
  const double mean = 2.0 * tokens / ranks;
  ASSERT_GT(balance_peak(loads, placement::even(experts, ranks)), 4 * mean);
  const placement table = balanced_placement(loads, topology::from_sizes({4, 4}), {.slots = experts + 16});
  EXPECT_LE(balance_peak(loads, table), 1.1 * mean);
}

TEST(Balance, GivesUnevenInterleavedNodesGroupsInProportion) {
  const topology nodes = topology::from_labels({0, 1, 0, 0});
  const std::vector<double> loads(8, 1);
  const placement table = balanced_placement(loads, nodes, {.slots = 12, .groups = 4});
  EXPECT_TRUE(groups_stay_within_nodes(table, nodes, 4));
  EXPECT_DOUBLE_EQ(balance_peak(loads, table), 2);
}

TEST(Balance, SplitsGroupsThatNoNodeHasRoomFor) {
  const std::vector<double> loads(8, 1);
  EXPECT_EQ(balance_peak(loads, balanced_placement(loads, topology::from_sizes({3, 1}), {.groups = 2})), 2);
}

TEST(Balance, SlotsNeedNotDivideByTheRanks) {
  const topology nodes = topology::from_sizes({2, 2});
  const placement six = balanced_placement(std::vector<double>(6, 1), nodes, {.groups = 2});
  EXPECT_TRUE(groups_stay_within_nodes(six, nodes, 2));
  for (int rank = 0; rank < 4; ++rank) EXPECT_EQ(std::ssize(six.experts_of(rank)), rank % 2 == 0 ? 2 : 1);
  EXPECT_EQ(balanced_placement(std::vector{0.0}, nodes), placement(1, {{0}, {}, {}, {}}));
}

TEST(Balance, HandlesAThousandRanks) {
  constexpr int experts = 4096, ranks = 1024;
  std::vector<double> loads(experts);
  for (int expert = 0; expert < experts; ++expert) loads[expert] = 1.0 / (1 + expert * 37 % experts);
  const double mean = std::accumulate(loads.begin(), loads.end(), 0.0) / ranks;
  const topology nodes = topology::from_sizes(std::vector(ranks / 8, 8));
  EXPECT_LE(balance_peak(loads, balanced_placement(loads, nodes, {.slots = 2 * experts})), 1.05 * mean);
}

std::vector<double> scattered(std::vector<double> loads, double sigma, unsigned seed) {
  std::mt19937 random(seed);
  for (double& load : loads) load *= std::lognormal_distribution<double>(0, sigma)(random);
  return loads;
}

topology nodes_of_eight(int ranks) { return topology::from_sizes(std::vector(ranks / 8, 8)); }

TEST(Balance, ManyExpertsWithTwoReplicasAreEvenAndOutliveARankEvenly) {
  const std::vector<double> loads = scattered(std::vector(4096, 1.0), 1, 1);
  const double mean = std::accumulate(loads.begin(), loads.end(), 0.0) / 32;
  const placement table = balanced_placement(loads, nodes_of_eight(32), {.min_replicas = 2});
  EXPECT_LT(balance_peak(loads, table), 1.01 * mean);
  EXPECT_LT(balance_peak(loads, placement_without(table, {5})), 1.3 * mean);
}

TEST(Balance, ADriftMovesFewExpertsAndSaysHowNearItCame) {
  const topology nodes = nodes_of_eight(144);
  for (unsigned seed = 0; seed < 6; ++seed) {
    const std::vector<double> before = scattered(std::vector(256, 1.0), 0.5, seed);
    const std::vector<double> loads = scattered(before, 0.05, 100 + seed);
    const balance_options options{.slots = 288, .tolerance = seed == 0 ? 0 : 0.02};
    const placement current = balanced_placement(before, nodes, options);
    rebalance_report report;
    const placement next = rebalanced_placement(loads, nodes, current, options, &report);
    const double from_scratch = balance_peak(loads, balanced_placement(loads, nodes, options));
    EXPECT_LT(experts_to_move(current, next), 288 / 4) << seed;
    EXPECT_LT(balance_peak(loads, next), 1.05 * from_scratch) << seed;
    EXPECT_EQ(report.within_tolerance, balance_peak(loads, next) <= (1 + options.tolerance) * from_scratch)
        << seed;
    EXPECT_DOUBLE_EQ(report.busiest_load, balance_peak(loads, next));
    EXPECT_DOUBLE_EQ(report.busiest_from_scratch, from_scratch);
  }
}

TEST(Balance, LosingOneOfManyRanksMovesAFewRanksWorth) {
  const std::vector<double> loads = scattered(std::vector(2560, 1.0), 0.5, 2);
  const topology nodes = nodes_of_eight(320);
  const balance_options twice{.min_replicas = 2};
  const placement left = placement_without(balanced_placement(loads, nodes, twice), {3});
  rebalance_report report;
  const placement next = rebalanced_placement(loads, topology_without(nodes, {3}), left, twice, &report);
  EXPECT_TRUE(report.within_tolerance);
  EXPECT_LT(experts_to_move(left, next), 8 * 16);
  for (int expert = 0; expert < next.experts(); ++expert) ASSERT_EQ(next.replicas_of(expert), 2);
}

TEST(Balance, RefusesBadInput) {
  const topology nodes = topology::from_sizes({2});
  const std::vector<double> loads{1, 2, 3, 4};
  EXPECT_TRUE(refuses({"slots is 3", "from 4"}, [&] { balanced_placement(loads, nodes, {.slots = 3}); }));
  EXPECT_TRUE(refuses({"groups is 3"}, [&] { balanced_placement(loads, nodes, {.groups = 3}); }));
  EXPECT_TRUE(refuses({"groups is 0"}, [&] { balanced_placement(loads, nodes, {.groups = 0}); }));
  EXPECT_TRUE(refuses({"ranks is 0"}, [&] { balanced_placement(loads, topology()); }));
  EXPECT_TRUE(refuses({"loads is 0"}, [&] { balanced_placement({}, nodes); }));
  EXPECT_TRUE(refuses({"expert 1 is -2"}, [&] { balanced_placement(std::vector{1.0, -2.0}, nodes); }));
  EXPECT_TRUE(refuses({"expert 0 is nan"}, [&] { balanced_placement(std::vector{std::nan("")}, nodes); }));
  EXPECT_TRUE(refuses({"too large"}, [&] { balanced_placement(std::vector{1e308, 1e308}, nodes); }));
}

}  // namespace
}  // namespace hmoe::test
