#include "dispatch/plain_case.hpp"

namespace hmoe::test {
namespace {

TEST(Workspace, TheStatedSizeIsEnoughForTheCallersOwnMemory) {
  for (int seed = 0; seed < 40 && !HasFailure(); ++seed) {
    const layer_case layer = random_layer(seed);
    on_ranks(layer.ranks(), [&](const executor& exec, thread_transport& world) {
      dispatcher_options options = layer.options;
      const array<std::byte> space(
          exec, workspace_bytes<float>(options, options.exchange.topology, world.rank()).workspace);
      options.workspace = space.view();
      auto moe = make_dispatcher<float>(exec, world, options);
      layer_check<float>(exec, moe, layer).run();
    });
  }
}

/// DeepSeek-V3's layer on nodes of 8, with room for twice the mean load.
memory_needs deepseek_needs(std::int64_t tokens, std::int64_t experts, int nodes) {
  return workspace_bytes<bfloat16>({.experts = experts,
                                    .top_k = 8,
                                    .hidden = 7168,
                                    .max_tokens = tokens,
                                    .max_inbox_rows = 16 * tokens,
                                    .exchange = {.algorithm = algorithm::rail}},
                                   topology::from_sizes(std::vector<int>(nodes, 8)));
}

TEST(Workspace, FollowsTheDocumentedFormula) {
  constexpr double tokens = 4096, row = 2 * 7168, inbox_rows = 16 * tokens;
  for (const int nodes : {4, 32}) {
    const memory_needs needs = workspace_bytes<bfloat16>(
        {.experts = 256, .top_k = 8, .hidden = 7168, .max_tokens = 4096, .max_inbox_rows = 65536},
        topology::from_sizes(std::vector<int>(nodes, 1)));
    EXPECT_EQ(needs.inboxes, 3 * inbox_rows * (row + 8));
    const double sent = std::min(nodes - 1, 8) * tokens,
                 received = std::min((nodes - 1) * tokens, inbox_rows);
    EXPECT_NEAR(static_cast<double>(needs.workspace) / ((sent + received) * row), 1.01, 0.01);
    EXPECT_NEAR(static_cast<double>(needs.per_plan), 12 * 8 * (tokens + received), 4096);
  }
}

TEST(Workspace, WithNoBoundItStartsSmallAndGivesTheWorstCaseAsItsMost) {
  constexpr std::int64_t row = 2 * std::int64_t{7168}, mebibyte = 1 << 20;
  const memory_needs needs = workspace_bytes<bfloat16>(
      {.experts = 256, .top_k = 8, .hidden = 7168, .max_tokens = 4096}, topology::from_sizes({8}));
  EXPECT_EQ(needs.inboxes, (row + 8) * 3 * 8 * 4096 * 8);
  EXPECT_LT(needs.initial_inboxes, 4 * mebibyte);
  EXPECT_LT(needs.initial_workspace, 4 * mebibyte);
}

TEST(Workspace, TakesTheOptionsNodesByDefault) {
  dispatcher_options options{.experts = 8, .top_k = 1, .hidden = 30, .max_tokens = 64, .inboxes = 1};
  EXPECT_EQ(workspace_bytes<float>(options).inboxes, 64 * (30 * 4 + 8));
  options.exchange.topology = topology::from_sizes({4, 4});
  EXPECT_EQ(workspace_bytes<float>(options).inboxes, 8 * 64 * (30 * 4 + 8));
}

TEST(Workspace, TheDefaultInboxesServeATrainingStepWithWindows) {
  on_ranks(2, [](const executor& exec, thread_transport& world) {
    auto moe = make_dispatcher<float>(exec, world, {.experts = 2, .top_k = 1, .hidden = 1, .max_tokens = 1});
    const array<std::int32_t> ids(exec, std::vector{1 - world.rank()});
    const array<float> x(exec, std::vector{7.0F}), own(exec, std::vector{5.0F}), dx(exec, 1), dw(exec, 1);
    const plan made = moe.plan(routing{ids.matrix(1), x.matrix(1)});
    const inbox<float> arrived = moe.dispatch(made, x.matrix(1));
    const inbox<float> gradient = moe.combine_backward(made, x.matrix(1), arrived.rows(), dw.matrix(1));
    moe.dispatch_backward(made, own.matrix(1), dx.matrix(1));
    EXPECT_EQ(dx.read(), own.read());
    for (const auto [expert, rows] : moe.dispatch(made, x.matrix(1)).by_expert()) {
      EXPECT_EQ(rows(0, 0), 7) << expert;
      EXPECT_TRUE(refuses({"all 3 inboxes are in use"}, [&] { moe.lease(made, 1); }))
          << "the loop holds the third";
    }
  });
}

TEST(Workspace, GrowsNoFasterThanTheRanksOwnData) {
  const auto total = [](memory_needs needs) {
    return static_cast<double>(needs.inboxes + needs.workspace + needs.per_plan);
  };
  const double base = total(deepseek_needs(512, 3200, 200));
  EXPECT_LE(total(deepseek_needs(5120, 3200, 200)), 10 * base);
  EXPECT_LE(total(deepseek_needs(512, 32000, 200)), 1.01 * base);
  EXPECT_LE(total(deepseek_needs(512, 32000, 2000)), 1.05 * base);
}

}  // namespace
}  // namespace hmoe::test
