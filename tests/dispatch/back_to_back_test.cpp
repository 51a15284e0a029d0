// Whole training steps with nothing that waits in between, so that a buffer which is reused too early shows.
#include <deque>
#include <thread>

#include "dispatch/plain_case.hpp"

namespace hmoe::test {
namespace {

using BackToBack = on_device;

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
    std::minstd_rand random(layer.draw(0, moe.rank(), 0, 0));
    const auto maybe_fall_behind = [&] {
      constexpr int one_in = 4;
      if (random() % one_in == 0) std::this_thread::sleep_for(detail::shortest_sleep);
    };
    const plan made = moe.plan(inputs.chosen());
    maybe_fall_behind();
    inbox<float> rows =
        layer.split ? moe.begin_dispatch(made, inputs.x.view()).wait() : moe.dispatch(made, inputs.x.view());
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
  constexpr int steps = 6;
  for (std::uint64_t seed = 0; seed < (on_gpu ? 6 : 60); ++seed) {
    const layer_case first = plain_case(seed);
    on_ranks(first.ranks(), [&](const executor& exec, thread_transport& world) {
      SCOPED_TRACE(first.describe());
      std::deque<prepared_step> all;
      for (int step = 0; step < steps; ++step) {
        layer_case layer = first;
        layer.seed = detail::mix(seed, step);  // another routing and other values
        std::rotate(layer.tokens.begin(), layer.tokens.begin() + step % layer.ranks(), layer.tokens.end());
        all.emplace_back(exec, layer, world.rank());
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
