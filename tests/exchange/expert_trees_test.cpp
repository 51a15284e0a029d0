// Experts go to many nodes, and their gradients come back, along trees.
#include <bit>
#include <random>

#include "support/ranks.hpp"

namespace hmoe::test {
namespace {

using ExpertTrees = on_device;

/// A row is one small whole number, so that every type sums it exactly.
template <class T>
void check_trees(const topology& nodes, const placement& few, const placement& many,
                 std::int64_t most_copies) {
  static constexpr std::int64_t width = 16;
  const auto gradient = [](int rank, int expert) { return static_cast<float>((rank + expert) % 4); };
  on_ranks(nodes.ranks(), [&](const executor& exec, thread_transport& world) {
    const int rank = world.rank();
    const auto rows = [&](const placement& table, const auto& value) {
      std::vector<T> values;
      for (const int expert : table.experts_of(rank)) values.insert(values.end(), width, T(value(expert)));
      return values;
    };
    const auto expect_rows = [](const array<T>& got, const std::vector<T>& expected) {
      const std::vector<T> values = got.read();
      EXPECT_EQ(std::vector<float>(values.begin(), values.end()),
                std::vector<float>(expected.begin(), expected.end()));
    };
    const auto weight = [](int expert) { return static_cast<float>(expert + 1); };
    const auto total = [&](int expert) {
      float sum = 0;
      for (int peer = 0; peer < nodes.ranks(); ++peer)
        sum += gradient(peer, expert) * static_cast<float>(std::ranges::count(many.experts_of(peer), expert));
      return sum;
    };
    auto moe = make_dispatcher<float>(exec, world,
                                      {.experts = few.experts(),
                                       .top_k = 1,
                                       .hidden = 1,
                                       .max_tokens = 1,
                                       .exchange = {.topology = nodes, .windows = false}});
    const auto across_nodes = [&](std::int64_t peer_counters::* bytes) {
      std::int64_t all = 0;
      const std::vector<peer_counters> peers = moe.counters().peers;
      for (int peer = 0; peer < nodes.ranks(); ++peer)
        all += nodes.node_of(peer) == nodes.node_of(rank) ? 0 : peers[peer].*bytes;
      return all;
    };
    const array<T> weights(exec, rows(few, weight)), copies(exec, rows(many, [](int) { return -1.0F; }));
    const std::int64_t sent = across_nodes(&peer_counters::bytes_sent);
    moe.move_experts(few, weights.matrix(width), many, copies.matrix(width));
    EXPECT_LE(across_nodes(&peer_counters::bytes_sent) - sent, most_copies * width * std::int64_t{sizeof(T)});
    expect_rows(copies, rows(many, weight));

    const array<T> gradients(exec, rows(many, [&](int expert) { return gradient(rank, expert); }));
    const std::int64_t received = across_nodes(&peer_counters::bytes_received);
    moe.sum_replicas(many, gradients.matrix(width), few, weights.matrix(width));
    EXPECT_LE(across_nodes(&peer_counters::bytes_received) - received,
              most_copies * width * std::int64_t{sizeof(float)});
    expect_rows(weights, rows(few, total));
  });
}

TEST_F(ExpertTrees, ARankHandlesLog2OfTheNodesCopies) {
  const topology nodes = topology::from_sizes(on_gpu ? std::vector(8, 1) : std::vector(16, 2));
  std::vector<std::vector<std::int32_t>> owned(nodes.ranks());
  owned[5] = {0};
  check_trees<float>(nodes, {1, owned}, {1, std::vector(nodes.ranks(), owned[5])}, on_gpu ? 3 : 4);
}

TEST_F(ExpertTrees, AnyTablesOnAnyNodesGiveTheDefinitionsRows) {
  constexpr int experts = 3;
  std::mt19937 random(1);
  for (int trial = 0; trial < (on_gpu ? 3 : 30); ++trial) {
    SCOPED_TRACE(trial);
    std::vector<int> labels(on_gpu ? most_ranks : 12);
    for (int& label : labels) label = static_cast<int>(random() % (2 + (trial + 5) % 9));
    const auto table = [&](unsigned most_replicas) {
      std::vector<std::vector<std::int32_t>> held(labels.size());
      for (int expert = 0; expert < experts; ++expert) {
        for (auto replicas = 1 + random() % most_replicas; replicas > 0; --replicas)
          held[random() % held.size()].push_back(expert);
      }
      return placement(experts, held);
    };
    const placement few = table(2), many = table(20);
    const auto check =
        trial % 3 == 0 ? check_trees<float16> : (trial % 3 == 1 ? check_trees<bfloat16> : check_trees<float>);
    check(topology::from_labels(labels), few, many, experts * std::bit_width(labels.size()));
  }
}

}  // namespace
}  // namespace hmoe::test
