// A scope of the user's own needs no more than `routing_scope` asks for.
#include <cstring>

#include "routing/batch.hpp"

namespace hmoe::test {
namespace {

/// Two ranks that hold the same tokens. It is const, moves only 32-bit integers, and has no topology.
struct equal_ranks {
  host_executor exec;

  const host_executor& executor() const { return exec; }
  static int rank() { return 0; }
  static int size() { return 2; }
  static void all_gather(vector_view<std::int32_t> own, vector_view<std::int32_t> all) {
    for (int other = 0; other < size(); ++other)
      std::memcpy(all.data + other * own.size, own.data, own.size * sizeof(std::int32_t));
  }
  static void all_to_all(vector_view<std::int32_t> /*send*/, vector_view<std::int32_t> /*receive*/) {
    FAIL() << "sums this small are gathered";
  }
};

TEST(OwnScope, SumsALossOverItsRanks) {
  const staged batch(sample::random(9, 6, 2));
  const equal_ranks ranks{batch.exec};
  const losses::alignment sum_over_tokens{{3}};
  const float alone = batch.loss(sum_over_tokens);
  ASSERT_GT(alone, 0);
  compute_loss(ranks, sum_over_tokens, batch.logits, batch.choices, batch.scalar.data(), batch.options);
  EXPECT_EQ(batch.scalar.read()[0], 2 * alone);
}

TEST(OwnScope, WithoutATopologyMustSayWhichExpertsAreOnTheNode) {
  const staged batch(sample{1, 4, 2, {4, 3, 2, 1}});
  const equal_ranks ranks{batch.exec};
  EXPECT_TRUE(refuses({"needs on_node"},
                      [&] { route(ranks, gates::topology_aware{}, batch.logits, batch.choices); }));
  const array<std::int32_t> on_node(batch.exec, indices{0, 0, 1, 1});
  route(ranks, gates::topology_aware{.share = 0, .on_node = on_node.view()}, batch.logits, batch.choices);
  EXPECT_EQ(batch.ids.read(), (indices{2, 3}));
}

}  // namespace
}  // namespace hmoe::test
