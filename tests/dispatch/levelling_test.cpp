// A plan splits each expert's rows among its replicas so that the ranks are level.
#include <cmath>
#include <random>

#include "support/levelling.hpp"

namespace hmoe::test {
namespace {

using Levelling = on_device;

TEST_F(Levelling, AStaleTableIsSplitNearlyAsWellAsItCanBe) {
  constexpr int ranks = 8, experts = 32, k = 4, step_tokens = 512;
  for (int seed = 0; seed < (on_gpu ? 2 : 12); ++seed) {
    std::mt19937_64 random(seed);
    std::lognormal_distribution<double> popularity(0, 0.4 + 0.3 * (seed % 4)), drift(0, 0.5);
    std::vector<double> loads(experts);
    for (double& load : loads) load = popularity(random);
    const topology nodes = topology::from_sizes(seed % 2 == 0 ? std::vector{8} : std::vector{4, 4});
    const placement table = balanced_placement(loads, nodes, {.slots = experts + ranks * (1 + seed % 3)});
    std::vector<std::int32_t> ids;
    for (int step = 0; step < (on_gpu ? 1 : 4); ++step) {
      std::vector<double> now = loads;
      for (double& load : now) load *= drift(random);
      std::discrete_distribution<std::int32_t> pick(now.begin(), now.end());
      for (int i = 0; i < step_tokens * k; ++i) ids.push_back(pick(random));
    }
    EXPECT_LT(excess_over_best(ids, k, step_tokens, table, nodes), 0.03) << "seed " << seed;
  }
}

#if HMOE_TEST_CUDA
TEST_F(Levelling, AGraphSplitsAsTheHostDoesAndKeepsItsPlan) {
  constexpr int ranks = 3, experts = 6, tokens = 40;
  const placement table(experts, {{0, 1, 2}, {2, 3, 0}, {4, 5, 0}});
  const dispatcher_options options{.experts = experts,
                                   .top_k = 1,
                                   .hidden = 1,
                                   .max_tokens = tokens,
                                   .sizing = sizing::fixed,
                                   .spare_slots = 1,
                                   .exchange = {.topology = topology::from_sizes({ranks})}};
  const auto ids_of = [](int step) {
    return tabulate<std::int32_t>(ranks, tokens,
                                  [&](int rank, int t) { return t * (rank + 1) % (experts - step); });
  };
  on_ranks(ranks, [&](const executor& exec, thread_transport& world) {
    auto moe = make_dispatcher<float>(exec, world, options);
    moe.set_placement(table);
    const array<std::int32_t> ids(exec, ids_of(0));
    const array<float> weights(exec, tokens);
    const routing chosen{ids.matrix(1).slice(world.rank() * tokens, tokens), weights.matrix(1)};
    moe.plan(chosen);
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t replay = nullptr;
    ASSERT_EQ(cudaStreamBeginCapture(exec.stream(), cudaStreamCaptureModeThreadLocal), cudaSuccess);
    const vector_view<const std::int32_t> captured = moe.plan(chosen).offsets();
    ASSERT_EQ(cudaStreamEndCapture(exec.stream(), &graph), cudaSuccess);
    ASSERT_EQ(cudaGraphInstantiate(&replay, graph, 0), cudaSuccess);
    EXPECT_NE(moe.plan(chosen).offsets().data, captured.data);
    for (const int step : {1, 3}) {
      const std::vector<std::int32_t> all = ids_of(step);
      upload(exec, ids.data(), all);
      ASSERT_EQ(cudaGraphLaunch(replay, exec.stream()), cudaSuccess);
      std::vector<matrix_view<const std::int32_t>> by_rank(ranks);
      for (std::int64_t rank = 0; rank < ranks; ++rank) by_rank[rank] = {&all[rank * tokens], tokens, 1};
      EXPECT_EQ(download(exec, captured).back(),
                dispatch_traffic<float>(options, by_rank, {.placement = table}).rank_rows[world.rank()]);
    }
    cudaGraphExecDestroy(replay);
    cudaGraphDestroy(graph);
  });
}
#endif

}  // namespace
}  // namespace hmoe::test
