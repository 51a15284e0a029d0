#include "exchange/dry_run.hpp"
#include "support/ranks.hpp"

namespace hmoe::test {
namespace {

TEST(Schedule, UnevenAndInterleavedNodesDeliverEveryBlock) {
  for (std::uint64_t seed = 0; seed < 100; ++seed) {
    std::vector<int> node_of(1 + detail::mix(seed, 0) % 24);
    for (std::size_t rank = 0; rank < node_of.size(); ++rank)
      node_of[rank] = static_cast<int>(detail::mix(seed, rank + 1) % (1 + seed % 6));
    for (const algorithm scheme : {algorithm::flat, algorithm::leader, algorithm::rail}) {
      const dry_run run(topology::from_labels(node_of), scheme);
      EXPECT_EQ(run.unmatched, 0) << seed << name_of(scheme);
      EXPECT_EQ(run.misplaced, 0) << seed << name_of(scheme);
    }
  }
}

TEST(Schedule, TheLeaderSchemeHoldsHetuMoEsBlocksAtEachStage) {
  const dry_run run(topology::from_sizes({2, 2}), algorithm::leader);
  std::vector<labels> as_digits(run.first_rank.begin() + 1, run.first_rank.end() - 1);
  for (labels& stage : as_digits) {
    for (std::int32_t& label : stage) label = label / 4 * 10 + label % 4;
  }
  const std::vector<labels> expected{{0, 1, 2, 3, 10, 11, 12, 13},
                                     {0, 10, 1, 11, 2, 12, 3, 13},
                                     {0, 10, 1, 11, 20, 30, 21, 31},
                                     {0, 10, 20, 30, 1, 11, 21, 31}};
  EXPECT_EQ(as_digits, expected);
}

TEST(Schedule, AutomaticTakesHierarchyOnlyForSmallBlocksAndSaysWhy) {
  const topology cluster = topology::from_sizes({4, 4, 4, 4});
  EXPECT_NE(choose_all_to_all(cluster, 64).algorithm, algorithm::flat);
  // Only if a node's ranks gain nothing by working side by side does one of them do as well as all.
  EXPECT_EQ(choose_all_to_all(cluster, 64, {.parallel_speedup = 1}).algorithm, algorithm::leader);
  EXPECT_EQ(choose_all_to_all(cluster, 64, {.parallel_speedup = 4}).algorithm, algorithm::rail);
  EXPECT_EQ(choose_all_to_all(topology::from_sizes(std::vector(32, 8)), 1024).algorithm, algorithm::rail);
  EXPECT_EQ(choose_all_to_all(cluster, 1 << 20).algorithm, algorithm::flat);
  EXPECT_NE(choose_all_to_all(cluster, 64).reason.find("4 nodes of up to 4 ranks"), std::string::npos);
  EXPECT_EQ(choose_all_to_all(topology::from_sizes({8}), 64).reason, "all ranks are on one node");
  EXPECT_EQ(choose_all_to_all(cluster, 64, {.network_message_seconds = 1e-9, .local_message_seconds = 1e-9})
                .algorithm,
            algorithm::flat);
}

}  // namespace
}  // namespace hmoe::test
