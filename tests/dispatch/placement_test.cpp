#include "dispatch/plain_case.hpp"

namespace hmoe::test {
namespace {

using Placement = on_device;

/// Every expert somewhere, and then some more copies; a rank may hold none, or one expert twice.
placement random_placement(std::uint64_t seed, std::int64_t experts, int ranks, int extra) {
  std::vector<std::vector<std::int32_t>> table(ranks);
  for (std::int64_t i = 0; i < experts + extra; ++i) {
    std::vector<std::int32_t>& held = table[detail::mix(seed, i) % ranks];
    held.insert(held.begin() + static_cast<int>(detail::mix(i, seed) % (held.size() + 1)),
                static_cast<std::int32_t>(i < experts ? i : detail::mix(seed, -i) % experts));
  }
  return {experts, table};
}

layer_case with_room(layer_case layer, int extra) {
  layer.options.spare_slots = static_cast<int>(layer.options.experts) + extra;
  return layer;
}

TEST_F(Placement, AnyTableWithoutReplicasMatchesTheOracle) {
  for (int seed = 0; seed < (on_gpu ? 5 : 40) && !HasFailure(); ++seed) {
    const layer_case layer = with_room(plain_case(seed), 0);
    SCOPED_TRACE(layer.describe());
    on_ranks(layer.ranks(), [&](const executor& exec, thread_transport& world) {
      auto moe = make_dispatcher<float>(exec, world, layer.options);
      moe.set_placement(random_placement(seed, layer.options.experts, layer.ranks(), 0));
      layer_check<float>(exec, moe, layer).run();
    });
  }
}

/// Runs the layer forward and backward, checks it, and gives the rows of each of this rank's slots.
std::vector<std::int32_t> run_with_replicas(const executor& exec, thread_transport& world,
                                            const layer_case& layer, const placement& where) {
  const int rank = world.rank();
  const std::int64_t tokens = layer.tokens[rank], hidden = layer.options.hidden;
  auto moe = make_dispatcher<float>(exec, world, layer.options);
  moe.set_placement(where);
  const layer_inputs<float> inputs(exec, layer, rank);
  const scaling_experts scale(exec, where.experts_of(rank));
  const strided<float> y(exec, tokens, hidden, unwritten), dx(exec, tokens, hidden, unwritten);
  const inbox<float> arrived = dispatch_on(moe, layer, inputs.chosen(), inputs.x.view());
  const plan& made = arrived.plan();
  scale(made, arrived.rows(), arrived.rows());
  moe.combine(made, arrived.rows(), y.view());
  const inbox<float> gradient = moe.combine_backward(made, inputs.x.view());
  scale(made, gradient.rows(), gradient.rows());
  moe.dispatch_backward(made, gradient.rows(), dx.view());
  moe.synchronize();
  const auto expected = tabulate<float>(
      tokens, hidden, scaled_output(layer, rank, [&](int t, int c) { return layer.x(rank, t, c); }));
  EXPECT_EQ(y.read(), expected);
  EXPECT_EQ(dx.read(), expected);
  return download(exec, made.counts());
}

TEST_F(Placement, ReplicasGiveTheSameOutputsOnTheDirectPaths) {
  for (int seed = 0; seed < (on_gpu ? 4 : 60) && !HasFailure(); ++seed) {
    const layer_case layer = with_room(plain_case(seed), 6).on(seed % 2 == 0 ? path::direct : path::shared);
    SCOPED_TRACE(layer.describe());
    const placement where = random_placement(seed, layer.options.experts, layer.ranks(), 1 + seed % 6);
    on_ranks(layer.ranks(), [&](const executor& exec, thread_transport& world) {
      run_with_replicas(exec, world, layer, where);
    });
  }
}

TEST_F(Placement, ReplicasGiveTheSameOutputsOnThePlannedPath) {
  for (int seed = 0; seed < (on_gpu ? 8 : 80) && !HasFailure(); ++seed) {
    const layer_case layer = with_room(plain_case(seed), 6);
    SCOPED_TRACE(layer.describe());
    const placement where = random_placement(seed, layer.options.experts, layer.ranks(), 1 + seed % 6);
    std::vector<std::int32_t> rows(where.slots().size());
    on_ranks(layer.ranks(), [&](const executor& exec, thread_transport& world) {
      std::ranges::copy(run_with_replicas(exec, world, layer, where),
                        rows.begin() + where.first_slot(world.rank()));
    });
    std::vector<std::int32_t> of_expert(layer.options.experts);
    for (std::size_t slot = 0; slot < rows.size(); ++slot) of_expert[where.slots()[slot]] += rows[slot];
    EXPECT_EQ(of_expert, layer.inbox_of(placement::even(layer.options.experts, 1).slots()).counts);
  }
}

TEST_F(Placement, TokensPreferTheirOwnRankAndThenTheirNode) {
  on_ranks(4, [](const executor& exec, thread_transport& world) {
    auto moe = make_dispatcher<float>(exec, world,
                                      {.experts = 1,
                                       .top_k = 1,
                                       .hidden = 1,
                                       .max_tokens = 3,
                                       .exchange = {.topology = topology::from_labels({0, 1, 1, 0})}});
    moe.set_placement({1, {{}, {}, {0}, {0}}});
    const array<std::int32_t> ids(exec, 3);
    const array<float> weights(exec, 3);
    moe.plan(routing{ids.matrix(1), weights.matrix(1)});
    const std::vector<std::vector<std::int64_t>> expected{
        {0, 0, 0, 0}, {0, 0, 0, 0}, {0, 3, 3, 0}, {3, 0, 0, 3}};
    EXPECT_EQ(moe.counters().rows_received, expected[world.rank()]);
  });
}

TEST_F(Placement, LeftoverRowsAreSpreadOverTheReplicas) {
  constexpr int experts = 30, sender = 3;
  const auto all = tabulate<std::int32_t>(1, experts, [](int, int expert) { return expert; });
  on_ranks(4, [&](const executor& exec, thread_transport& world) {
    auto moe = make_dispatcher<float>(
        exec, world,
        {.experts = experts, .top_k = 1, .hidden = 1, .max_tokens = experts, .spare_slots = experts});
    moe.set_placement({experts, {all, all, all, {}}});
    const array<std::int32_t> ids(exec, all);
    const array<float> weights(exec, experts);
    const int tokens = world.rank() == sender ? experts : 0;
    const plan made = moe.plan(routing{ids.matrix(1).slice(0, tokens), weights.matrix(1).slice(0, tokens)});
    EXPECT_EQ(made.inbox_rows(), world.rank() == sender ? 0 : experts / 3);
  });
}

TEST_F(Placement, WeightsMoveBetweenTablesAndGradientsSum) {
  constexpr int experts = 5, width = 37;
  for (int seed = 0; seed < (on_gpu ? 4 : 30) && !HasFailure(); ++seed) {
    const int ranks = 1 + seed % 4;
    const placement from = random_placement(seed, experts, ranks, seed % 5),
                    to = random_placement(seed + 100, experts, ranks, seed % 3);
    on_ranks(ranks, [&](const executor& exec, thread_transport& world) {
      auto moe = make_dispatcher<float>(exec, world, {.experts = experts, .top_k = 1, .hidden = 1});
      const std::span<const std::int32_t> before = from.experts_of(world.rank()),
                                          after = to.experts_of(world.rank());
      const strided<float> weights(
          exec, std::ssize(before), width, [&](int s, int c) { return 100 * before[s] + c; }, seed % 2);
      const strided<float> gradients(
          exec, std::ssize(before), width,
          [&](int s, int c) { return (from.first_slot(world.rank()) + s + 1) * c; }, seed % 2);
      const strided<float> moved(exec, std::ssize(after), width, unwritten, seed % 3),
          summed(exec, std::ssize(after), width, unwritten, seed % 3);
      moe.move_experts(from, weights.view(), to, moved.view());
      moe.sum_replicas(from, gradients.view(), to, summed.view());
      moe.synchronize();
      EXPECT_EQ(moved.read(),
                tabulate<float>(std::ssize(after), width, [&](int s, int c) { return 100 * after[s] + c; }));
      EXPECT_EQ(summed.read(), tabulate<float>(std::ssize(after), width, [&](int s, int c) {
                  int sum = 0;
                  for (int slot = 0; slot < std::ssize(from.slots()); ++slot)
                    sum += from.slots()[slot] == after[s] ? (slot + 1) * c : 0;
                  return sum;
                }));
    });
  }
}

TEST_F(Placement, SumsMoreReplicasThanATokenCanHaveChoices) {
  constexpr int replicas = limits::top_k + 2;
  const executor exec = make_executor();
  auto moe = make_dispatcher<float>(exec, {.experts = 1, .top_k = 1, .hidden = 1});
  const array<float> terms(exec, tabulate<float>(replicas, 1, [](int slot, int) { return slot; })),
      total(exec, 1);
  moe.sum_replicas({1, {std::vector<std::int32_t>(replicas)}}, terms.matrix(1), placement::even(1, 1),
                   total.matrix(1));
  EXPECT_EQ(total.read(), std::vector<float>{replicas * (replicas - 1) / 2.0F});
}

TEST_F(Placement, ShadowsAreFilledAndSummedInPlace) {
  const placement base = placement::even(3, 3), shadowed(3, {{0}, {1, 0}, {2, 0}});
  on_ranks(3, [&](const executor& exec, thread_transport& world) {
    auto moe = make_dispatcher<float>(exec, world, {.experts = 3, .top_k = 1, .hidden = 1, .spare_slots = 1});
    const auto own = static_cast<float>(world.rank() + 1);
    const array<float> bank(exec, {own, 0});
    const auto rows = [&](const placement& where) {
      return bank.matrix(1).slice(0, std::ssize(where.experts_of(world.rank())));
    };
    moe.move_experts(base, rows(base), shadowed, rows(shadowed));
    moe.sum_replicas(shadowed, rows(shadowed), base, rows(base));
    moe.synchronize();
    EXPECT_EQ(bank.read(), world.rank() == 0 ? (std::vector<float>{3, 0}) : (std::vector<float>{own, 1}));
  });
}

TEST_F(Placement, RefusesBadTablesByName) {
  EXPECT_TRUE(refuses({"expert 1 no slot"}, [] { placement(2, {{0}, {0}}); }));
  EXPECT_TRUE(refuses({"expert 2 on rank 1"}, [] { placement(2, {{0}, {2}}); }));
  on_ranks(2, [](const executor& exec, thread_transport& world) {
    auto moe = make_dispatcher<float>(exec, world, {.experts = 2, .top_k = 1, .hidden = 1});
    EXPECT_TRUE(refuses({"rank 0 2 slots", "spare_slots"}, [&] { moe.set_placement({2, {{0, 1}, {0}}}); }));
    EXPECT_TRUE(fails_with(errc::disagreement, {"placement"},
                           [&] { moe.set_placement({2, {{world.rank()}, {1 - world.rank()}}}); }));
    EXPECT_EQ(moe.placement(), placement::even(2, 2));
  });
}

}  // namespace
}  // namespace hmoe::test
