#include <barrier>

#include "dispatch/plain_case.hpp"
#include "support/counted_memory.hpp"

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

/// Each rank's tokens choose 8 experts at random.
layer_traffic deepseek_step(int nodes, const std::vector<int>& tokens, const traffic_options& query,
                            algorithm scheme = algorithm::automatic) {
  const int experts = std::max(256, 8 * nodes);
  std::vector<std::vector<std::int32_t>> ids;
  std::vector<matrix_view<const std::int32_t>> views;
  for (const int count : tokens) {
    ids.push_back(tabulate<std::int32_t>(
        count, 8, [&](int t, int j) { return detail::mix(detail::mix(ids.size(), t), j) % experts; }));
    views.push_back({ids.back().data(), count, 8});
  }
  return dispatch_traffic<bfloat16>(
      {.experts = experts,
       .top_k = 8,
       .hidden = 7168,
       .max_tokens = 4096,
       .exchange = {.algorithm = scheme, .topology = topology::from_sizes(std::vector(nodes, 8))}},
      views, query);
}

TEST(Workspace, ADecodingStepNeedsUnder300MegabytesOnAnyNumberOfRanks) {
  for (const int nodes : {1, 2, 8, 32, 128}) {
    for (const bool on_gpus : {false, true}) {
      const step_memory held =
          deepseek_step(nodes, std::vector(8 * nodes, 128), {.path = path::direct, .on_gpus = on_gpus})
              .memory;
      EXPECT_LT(held.window + held.workspace, 300'000'000) << nodes << " nodes";
    }
  }
}

TEST(Workspace, ALeadersRoomForStepsThatAreNotCountedIsSmallToo) {
  const step_memory held =
      deepseek_step(8, std::vector(64, 1), {.path = path::direct, .on_gpus = true}, algorithm::leader).memory;
  EXPECT_LT(held.window + held.workspace, 300'000'000);
}

TEST(Workspace, OneRanksPromptCostsTheJobAFewTimesItsSize) {
  constexpr int prompt = 512, hidden = 128, k = 2;
  for (const int ranks : {4, 40}) {
    counted_memory counted;
    std::int64_t before = 0, after = 0;
    std::barrier counting(ranks, [&]() noexcept { before = std::exchange(after, counted.bytes()); });
    run_thread_ranks(ranks, [&](thread_transport& world) {
      const executor exec({.memory = &counted});
      auto moe = make_dispatcher<float>(exec, world,
                                        {.experts = ranks,
                                         .top_k = k,
                                         .hidden = hidden,
                                         .max_tokens = prompt,
                                         .exchange = {.windows = false}});
      const strided<std::int32_t> ids(exec, prompt, k, [&](int t, int j) { return (t + j) % ranks; });
      const array<float> weights(exec, prompt * k), x(exec, prompt * hidden);
      for (const int tokens : {1, world.rank() == 0 ? prompt : 1}) {
        const inbox<float> arrived =
            moe.dispatch(routing{ids.view().slice(0, tokens), weights.matrix(k).slice(0, tokens)},
                         x.matrix(hidden).slice(0, tokens));
        moe.combine(arrived.plan(), arrived.rows(), x.matrix(hidden).slice(0, tokens));
        counting.arrive_and_wait();
      }
    });
    EXPECT_LT(after - before, std::int64_t{8} * prompt * hidden * 4) << ranks << " ranks";
  }
}

TEST(Workspace, TheQueriesCoverWhatIsAllocatedOnEveryPath) {
  // Tables of ranks and slots, and the scratch space of the counts.
  constexpr std::int64_t small_tables = 1 << 17;
  for (int seed = 0; seed < 60 && !HasFailure(); ++seed) {
    layer_case layer = plain_case(seed).on(static_cast<path>(seed % 4));
    layer.options.exchange.windows = false;
    layer.options.max_row_bytes = 1 << 16;
    layer.options.max_tokens = layer.tokens.front() = seed % 3 == 0 ? 150 : 20;
    layer = layer.on(layer.way);
    SCOPED_TRACE(layer.describe());
    std::vector<std::vector<std::int32_t>> ids;
    std::vector<matrix_view<const std::int32_t>> views;
    for (int rank = 0; rank < layer.ranks(); ++rank) {
      ids.push_back(tabulate<std::int32_t>(layer.tokens[rank], layer.k(),
                                           [&](int t, int j) { return layer.id(rank, t, j); }));
      views.push_back({ids.back().data(), layer.tokens[rank], layer.k()});
    }
    const layer_traffic predicted = dispatch_traffic<float>(layer.options, views, {.path = layer.way});
    std::vector<std::int64_t> held(layer.ranks());
    on_ranks(layer.ranks(), [&](const executor& exec, thread_transport& world) {
      counted_memory counted;
      auto moe = make_dispatcher<float>(executor({.memory = &counted}), world, layer.options);
      const layer_inputs<float> inputs(exec, layer, world.rank());
      for (int step = 0; step < 2; ++step) {
        if (layer.way == path::tokens)
          moe.dispatch_tokens(inputs.chosen(), inputs.x.view());
        else
          dispatch_on(moe, layer, inputs.chosen(), inputs.x.view());
      }
      held[world.rank()] = counted.bytes();
      const memory_needs most = workspace_bytes<float>(layer.options, {}, world.rank());
      EXPECT_LE(counted.bytes(), most.inboxes + most.workspace + most.per_plan + small_tables);
      EXPECT_EQ(moe.chosen_algorithm().algorithm, predicted.chosen_algorithm.algorithm);
    });
    EXPECT_NEAR(std::ranges::max(held), predicted.memory.total(), small_tables);
  }
}

TEST(Workspace, WithNoBoundItStartsSmallAndGivesTheWorstCaseAsItsMost) {
  constexpr std::int64_t row = 2 * std::int64_t{7168}, mebibyte = 1 << 20;
  const memory_needs needs = workspace_bytes<bfloat16>(
      {.experts = 256, .top_k = 8, .hidden = 7168, .max_tokens = 4096}, topology::from_sizes({8}));
  // On the host, those in a window may be nearly as large as the others.
  EXPECT_NEAR(needs.inboxes, 2 * (row + 8) * 3 * 8 * 4096 * 8, 3 * row);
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
