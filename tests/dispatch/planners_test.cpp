// `dispatch` with a routing picks its planner by the step's size. Nothing but the traffic may show which.
#include "dispatch/plain_case.hpp"

namespace hmoe::test {
namespace {

using Planners = on_device;

/// Past `decoding_batch`.
constexpr int prompt_tokens = 140;

/// One step in bfloat16, with values and weights that round. Gives the inbox, the output and the tokens'
/// gradient.
std::array<std::vector<float>, 3> rounded_step(const executor& exec, dispatcher<bfloat16, executor>& moe,
                                               const layer_case& layer, int compared_tokens) {
  const int rank = moe.rank(), tokens = layer.tokens[rank];
  const std::int64_t hidden = layer.options.hidden;
  const strided<std::int32_t> ids(exec, tokens, layer.k(), [&](int t, int j) {
    return t < compared_tokens ? layer.id(rank, t, j) : no_expert;
  });
  const strided<float> weights(exec, tokens, layer.k(), [&](int t, int j) { return noise(rank, t, -j); });
  const strided<bfloat16> x(exec, tokens, hidden, [&](int t, int c) { return noise(rank + 10, t, c); }),
      y(exec, tokens, hidden, unwritten), dx(exec, tokens, hidden, unwritten);
  const inbox<bfloat16> arrived = dispatch_on(moe, layer, routing{ids.view(), weights.view()}, x.view());
  moe.synchronize();
  const std::vector<float> rows = as_floats(download(exec, arrived.rows()));
  const scaling_experts scale(exec, moe.local_experts());
  scale(arrived.plan(), arrived.rows(), arrived.rows());
  moe.combine(arrived.plan(), arrived.rows(), y.view());
  moe.dispatch_backward(arrived.plan(), arrived.rows(), dx.view());
  moe.synchronize();
  const auto compared = [&](const strided<bfloat16>& all) {
    return as_floats(download(exec, all.view().slice(0, std::min(tokens, compared_tokens))));
  };
  return {rows, compared(y), compared(dx)};
}

TEST_F(Planners, BothGiveTheSameBits) {
  constexpr int decoding_tokens = 9;
  for (int seed = 0; seed < (on_gpu ? 6 : 80) && !HasFailure(); ++seed) {
    layer_case small = plain_case(seed).on(path::direct);
    small.tokens.assign(small.ranks(), decoding_tokens);
    small.options.max_tokens = prompt_tokens;
    small.options.sizing = sizing::exact;
    // Tokens that choose nothing make one rank's step large, and change no row.
    layer_case large = small;
    large.tokens[seed % large.ranks()] = prompt_tokens;
    SCOPED_TRACE(small.describe());
    on_ranks(small.ranks(), [&](const executor& exec, thread_transport& world) {
      auto moe = make_dispatcher<bfloat16>(exec, world, small.options);
      const auto carried = rounded_step(exec, moe, small, decoding_tokens);
      EXPECT_EQ(rounded_step(exec, moe, large, decoding_tokens), carried);
      EXPECT_EQ(rounded_step(exec, moe, small.on(path::planned), decoding_tokens), carried);
      EXPECT_EQ(rounded_step(exec, moe, small, decoding_tokens), carried);
    });
  }
}

TEST_F(Planners, LargeAndSmallStepsAlternateOnEveryPath) {
  for (int seed = 0; seed < (on_gpu ? 3 : 45) && !HasFailure(); ++seed) {
    // Among more than three nodes, a shared batch's sums go through homes.
    const int ranks = 2 + seed % 7;
    layer_case small = plain_case(seed, ranks);
    if (seed % 2 == 1)
      small.options.exchange.topology =
          topology::from_labels(tabulate<int>(1, ranks, [](int, int rank) { return rank % 4; }));
    small.options.max_tokens = 2 * prompt_tokens;
    layer_case large = small;
    large.tokens.front() = prompt_tokens + seed % 2 * prompt_tokens;
    const path way = direct_paths[seed % direct_paths.size()];
    SCOPED_TRACE(large.on(way).describe());
    on_ranks(ranks, [&](const executor& exec, thread_transport& world) {
      auto moe = make_dispatcher<float>(exec, world, small.on(way).options);
      for (const layer_case& step : {small, large, small}) check_on_its_path(exec, moe, step.on(way));
    });
  }
}

TEST_F(Planners, ASmallStepThatCrowdsOneRankIsCounted) {
  constexpr int ranks = 6, tokens = 100;
  for (const bool windows : {true, false}) {
    const dispatcher_options options{
        .experts = ranks,
        .top_k = 1,
        .hidden = 1,
        .max_tokens = tokens,
        .exchange = {.topology = topology::from_sizes({1, 1, 1, 1, 2}), .windows = windows}};
    on_ranks(ranks, [&](const executor& exec, thread_transport& world) {
      auto moe = make_dispatcher<float>(exec, world, options);
      const strided<std::int32_t> ids(exec, tokens, 1, [](int, int) { return 1; });
      const auto value = [&](int t, int) { return tokens * world.rank() + t; };
      const strided<float> ones(exec, tokens, 1, [](int, int) { return 1; }), x(exec, tokens, 1, value),
          y(exec, tokens, 1, unwritten);
      const inbox<float> arrived = moe.dispatch(routing{ids.view(), ones.view()}, x.view());
      moe.combine(arrived.plan(), arrived.rows(), y.view());
      moe.synchronize();
      EXPECT_EQ(download(exec, arrived.rows()),
                tabulate<float>(world.rank() == 1 ? ranks * tokens : 0, 1, [](int row, int) { return row; }));
      EXPECT_EQ(y.read(), x.read());
      EXPECT_EQ(moe.counters().choices, tokens) << "the first attempt does not count";
    });
  }
}

std::int64_t bytes_sent(dispatcher<float, executor>& moe) {
  std::int64_t bytes = 0;
  for (const peer_counters& peer : moe.counters().peers) bytes += peer.bytes_sent;
  return bytes;
}

TEST_F(Planners, AStepWithItsOwnBoundPaysOnlyForThat) {
  constexpr int ranks = 4, bound = 2, hidden = 64;
  for (const path way : {path::planned, path::direct, path::shared}) {
    layer_case layer = plain_case(0, ranks).on(way);
    layer.tokens.assign(ranks, bound);
    layer.options = {.experts = 8,
                     .top_k = 2,
                     .hidden = hidden,
                     .max_tokens = bound,
                     .sizing = sizing::fixed,
                     .exchange = {.topology = topology::from_sizes({2, 2})}};
    dispatcher_options roomy = layer.options;
    roomy.max_tokens = 16 * bound;
    on_ranks(ranks, [&](const executor& exec, thread_transport& world) {
      const layer_inputs<float> inputs(exec, layer, world.rank());
      const strided<float> y(exec, bound, hidden, unwritten);
      const auto step = [&](dispatcher<float, executor>& moe, std::int64_t max_tokens) {
        const std::int64_t before = bytes_sent(moe);
        routing chosen = inputs.chosen();
        chosen.max_tokens = max_tokens;
        const inbox<float> arrived = dispatch_on(moe, layer, chosen, inputs.x.view());
        moe.combine(arrived.plan(), arrived.rows(), y.view());
        return std::tuple(bytes_sent(moe) - before, arrived.rows().rows, y.read());
      };
      auto tight = make_dispatcher<float>(exec, world, layer.options),
           wide = make_dispatcher<float>(exec, world, roomy);
      step(tight, 0);
      step(wide, 0);
      EXPECT_EQ(step(wide, bound), step(tight, 0));
      EXPECT_EQ(std::get<2>(step(wide, 0)), std::get<2>(step(tight, 0)));
    });
  }
}

TEST_F(Planners, ReplicasAllGetRowsFromStepsOfOneToken) {
  constexpr int ranks = 8, steps = 40, experts = 9;
  on_ranks(ranks, [&](const executor& exec, thread_transport& world) {
    auto moe = make_dispatcher<float>(
        exec, world, {.experts = experts, .top_k = 2, .hidden = 1, .max_tokens = 1, .spare_slots = experts});
    // The senders hold no replica of expert 0, and the first of them is idle.
    moe.set_placement({experts, {{1, 2, 3, 4, 5, 6, 7, 8}, {}, {}, {}, {0}, {0}, {0}, {0}}});
    const int tokens = world.rank() == 0 || world.rank() >= ranks / 2 ? 0 : 1;
    enum class varying : std::uint8_t { ids, weights, values };
    for (const varying what : {varying::ids, varying::weights, varying::values}) {
      std::int64_t rows = 0;
      for (int step = 0; step < (on_gpu ? steps / 4 : steps); ++step) {
        const auto number = [&](varying part) {
          return part == what ? 1 + (step + world.rank()) % (experts - 1) : 1;
        };
        const array<std::int32_t> ids(exec, std::vector{0, number(varying::ids)});
        const array<float> weights(exec, std::vector(2, static_cast<float>(number(varying::weights))));
        const array<float> x(exec, std::vector(1, static_cast<float>(number(varying::values))));
        rows += moe.dispatch(routing{ids.matrix(2).slice(0, tokens), weights.matrix(2).slice(0, tokens)},
                             x.matrix(1).slice(0, tokens))
                    .rows()
                    .rows;
      }
      if (world.rank() >= ranks / 2) {
        EXPECT_GT(rows, on_gpu ? 0 : 3 * steps / 8) << "half of a fair share";
      }
    }
  });
}

}  // namespace
}  // namespace hmoe::test
