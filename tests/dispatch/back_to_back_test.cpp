// Whole training steps with nothing that waits in between, so that a buffer which is reused too early shows.
#include <deque>
#include <thread>

#include "dispatch/plain_case.hpp"
#include "support/tapped_transport.hpp"

namespace hmoe::test {
namespace {

using BackToBack = on_device;

void fall_behind_at_times(std::minstd_rand& random) {
  constexpr int one_in = 4;
  if (random() % one_in == 0) std::this_thread::sleep_for(detail::shortest_sleep);
}

/// Everything that one step reads and writes, made in advance, since making it synchronises.
struct prepared_step {
  prepared_step(const executor& exec, layer_case routed, int rank)
      : layer(std::move(routed)),
        inputs(exec, layer, rank),
        dy(exec, layer.tokens[rank], layer.options.hidden,
           [&](int t, int c) { return layer.dy(rank, t, c); }),
        y(exec, layer.tokens[rank], layer.options.hidden, unwritten),
        dx(exec, layer.tokens[rank], layer.options.hidden, unwritten) {}

  void run(dispatcher<float, executor>& moe, const scaling_experts& experts) const {
    std::minstd_rand random(detail::mix(layer.seed, moe.rank()));
    const auto maybe_fall_behind = [&] { fall_behind_at_times(random); };
    maybe_fall_behind();
    inbox<float> rows = dispatch_on(moe, layer, inputs.chosen(), inputs.x.view());
    const plan made = rows.plan();
    if (layer.seed % 2 == 0) {  // two calls in a row that go out
      maybe_fall_behind();
      rows = {};
      rows = moe.dispatch(made, inputs.x.view());
    }
    maybe_fall_behind();
    experts(made, rows.rows(), rows.rows());
    pending<executor> combining;
    if (layer.split)
      combining = moe.begin_combine(made, rows.rows(), y.view());
    else
      moe.combine(made, rows.rows(), y.view());
    rows = {};  // so that the gradient may take the same buffer
    maybe_fall_behind();
    rows = moe.combine_backward(made, dy.view());
    maybe_fall_behind();
    experts(made, rows.rows(), rows.rows());
    moe.dispatch_backward(made, rows.rows(), dx.view());
  }

  void check(int rank) const {
    const auto expected = [&](const auto& value) {
      return tabulate<float>(layer.tokens[rank], layer.options.hidden, scaled_output(layer, rank, value));
    };
    EXPECT_EQ(y.read(), expected([&](int t, int c) { return layer.x(rank, t, c); }));
    EXPECT_EQ(dx.read(), expected([&](int t, int c) { return layer.dy(rank, t, c); }));
  }

  layer_case layer;
  layer_inputs<float> inputs;
  strided<float> dy, y, dx;
};

TEST_F(BackToBack, EveryStepMatchesTheOracle) {
  constexpr int steps = 8;
  for (std::uint64_t seed = 0; seed < (on_gpu ? 6 : 60); ++seed) {
    const layer_case first = plain_case(seed);
    on_ranks(first.ranks(), [&](const executor& exec, thread_transport& inner) {
      SCOPED_TRACE(first.describe());
      // Ranks also fall behind inside their calls, at any message.
      tapped_transport world(inner);
      std::minstd_rand random(detail::mix(seed, world.rank()));
      world.before_start = [&](const batch&) { fall_behind_at_times(random); };
      world.on_test = [&](bool done) { return done && (fall_behind_at_times(random), true); };
      std::deque<prepared_step> all;
      for (int step = 0; step < steps; ++step) {
        layer_case layer = first;
        layer.seed = detail::mix(seed, step);  // another routing and other values
        std::rotate(layer.tokens.begin(), layer.tokens.begin() + step % layer.ranks(), layer.tokens.end());
        constexpr std::array ways{path::planned, path::direct, path::direct, path::shared};
        all.emplace_back(exec, layer.on(ways[detail::mix(step, seed) % ways.size()]), world.rank());
      }
      auto moe = make_dispatcher<float>(exec, world, first.options);
      const scaling_experts experts(exec, moe.local_experts());
      for (const prepared_step& step : all) step.run(moe, experts);
      moe.synchronize();
      for (const prepared_step& step : all) step.check(world.rank());
    });
  }
}

}  // namespace
}  // namespace hmoe::test
