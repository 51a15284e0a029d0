// Fixed sizes: problems go to a status, and on a GPU a whole layer replays as one graph.
#include "dispatch/plain_case.hpp"

namespace hmoe::test {
namespace {

using FixedSizes = on_device;

TEST_F(FixedSizes, BadIdsAndOverflowsSetAStatusOnEveryRank) {
  for (const int ranks : {1, 3}) {
    on_ranks(ranks, [&](const executor& exec, thread_transport& world) {
      auto moe = make_dispatcher<float>(exec, world,
                                        {.experts = ranks,
                                         .top_k = 1,
                                         .hidden = 1,
                                         .max_tokens = 3,
                                         .sizing = sizing::fixed,
                                         .max_inbox_rows = 2});
      const int own = world.rank();
      constexpr float failed = -1;
      const array<float> weights(exec, {1, 1, 1}), x(exec, {5, 6, 7}), y(exec, 3);
      const auto step = [&](const std::vector<std::int32_t>& chosen) {
        const array<std::int32_t> ids(exec, chosen);
        const plan made = moe.plan(routing{ids.matrix(1), weights.matrix(1)});
        moe.combine(made, moe.dispatch(made, x.matrix(1)).rows(), y.matrix(1));
        return nan_as(failed, y.read());
      };
      EXPECT_EQ(step({own, own == 0 ? 99 : no_expert, own}),
                (std::vector<float>{5, own == 0 ? failed : 0, 7}));
      EXPECT_TRUE(refuses({"rank 0", own == 0 ? "ids[1, 0] is 99" : "bad ids"}, [&] { moe.synchronize(); }));
      EXPECT_EQ(step({own, own, own == 0 ? own : no_expert}),
                (own == 0 ? std::vector<float>(3, failed) : std::vector<float>{5, 6, 0}));
      EXPECT_EQ(moe.status().value_or(error(errc::backend, "")).code(), errc::overflow);
      EXPECT_EQ(step({no_expert, own, own}), (std::vector<float>{0, 6, 7}));
      EXPECT_FALSE(moe.status());
    });
  }
}

TEST_F(FixedSizes, TooManyTokensOnOneRankFailAllOnceAndLeaveItUsable) {
  for (const topology& nodes : {topology::from_sizes({3}), topology::from_sizes({1, 2})}) {
    on_ranks(3, [&](const executor& exec, thread_transport& world) {
      auto moe = make_dispatcher<float>(exec, world,
                                        {.experts = 3,
                                         .top_k = 1,
                                         .hidden = 1,
                                         .max_tokens = 2,
                                         .sizing = sizing::fixed,
                                         .exchange = {.topology = nodes}});
      const array<std::int32_t> ids(exec, {0, 2, 1});
      const array<float> weights(exec, {1, 2, 3}), x(exec, {5, 6}), y(exec, 2);
      const auto plan_first = [&](int tokens) {
        return moe.plan(routing{ids.matrix(1).slice(0, tokens), weights.matrix(1).slice(0, tokens)});
      };
      if (on_gpu) {
        if (world.rank() == 1) {
          EXPECT_TRUE(refuses({"3 tokens, but max_tokens is 2"}, [&] { plan_first(3); }));
          moe.synchronize();
        } else {
          plan_first(2);
          EXPECT_TRUE(refuses({"rank 1 (node ", "bad ids or arguments"}, [&] { moe.synchronize(); }));
        }
      } else {
        EXPECT_TRUE(refuses({"on rank 1 (node ", "3 tokens, but max_tokens is 2"},
                            [&] { plan_first(world.rank() == 1 ? 3 : 2); }));
      }
      const plan made = plan_first(2);
      moe.combine(made, moe.dispatch(made, x.matrix(1)).rows(), y.matrix(1));
      moe.synchronize();
      EXPECT_EQ(y.read(), (std::vector<float>{5, 12}));
    });
  }
}

/// Route, plan, dispatch, experts and combine, forward and backward, on buffers that stay in place.
class fixed_layer {
 public:
  static constexpr int tokens = 7, experts = 6, k = 2, hidden = 24;

  fixed_layer(const executor& exec, thread_transport& world, bool split, path way = path::planned)
      : exec_(exec),
        rank_(way == path::shared ? 0 : world.rank()),
        moe_(make_dispatcher<float>(exec, world,
                                    {.experts = experts,
                                     .top_k = k,
                                     .hidden = hidden,
                                     .max_tokens = tokens,
                                     .sizing = sizing::fixed,
                                     .row_alignment = 4,
                                     .spare_slots = 1})),
        scale_(exec, moe_.local_experts()) {
    layer_.split = split;
    layer_.way = way;
  }

  /// Two experts tie for the top, so each has a weight of a half.
  void load(int step) {
    step_ = step;
    upload(exec_, live_.data(), {live_tokens()});
    upload(exec_, x_.data(), tabulate<float>(tokens, hidden, [&](int t, int c) { return x(t, c); }));
    upload(exec_, logits_.data(), tabulate<float>(tokens, experts, [&](int t, int e) {
             return e == chosen(t, 0) || e == chosen(t, 1) ? 0 : -200;
           }));
  }

  void step() {
    const routing choices{ids_.matrix(k), weights_.matrix(k), live_.data()};
    route(exec_, gates::top_k{}, logits_.matrix(experts), choices);
    plan_ = {};
    const inbox<float> arrived = dispatch_on(moe_, layer_, choices, x_.matrix(hidden));
    plan_ = arrived.plan();
    scale_(plan_, arrived.rows(), arrived.rows());
    moe_.combine(plan_, arrived.rows(), y_.matrix(hidden));
    const inbox<float> gradient =
        moe_.combine_backward(plan_, x_.matrix(hidden), arrived.rows(), dw_.matrix(k));
    scale_(plan_, gradient.rows(), gradient.rows());
    moe_.dispatch_backward(plan_, gradient.rows(), dx_.matrix(hidden));
    route_backward(exec_, gates::top_k{}, logits_.matrix(experts), choices, dw_.matrix(k),
                   dlogits_.matrix(experts));
  }

  void check() {
    moe_.synchronize();
    const auto factor = [&](int t, int j) { return t < live_tokens() ? expert_factor(chosen(t, j)) : 0; };
    const auto expected = tabulate<float>(
        tokens, hidden, [&](int t, int c) { return (factor(t, 0) + factor(t, 1)) / 2 * x(t, c); });
    EXPECT_EQ(y_.read(), expected);
    EXPECT_EQ(dx_.read(), expected);
    EXPECT_EQ(dlogits_.read(), tabulate<float>(tokens, experts, [&](int t, int e) {
                float squares = 0;
                for (int c = 0; c < hidden; ++c) squares += x(t, c) * x(t, c);
                const float side = e == chosen(t, 0) ? 1 : (e == chosen(t, 1) ? -1 : 0);
                return side * squares * (factor(t, 0) - factor(t, 1)) / 4;
              }));
  }

  template <class Replay>
  void expect_failure_after_a_new_placement(const Replay& replay) {
    std::vector<std::vector<std::int32_t>> table(moe_.size());
    for (int slot = 0; slot <= experts; ++slot) table[slot % moe_.size()].push_back(slot % experts);
    moe_.set_placement({experts, table});
    replay();
    EXPECT_TRUE(refuses({"captured before set_placement"}, [&] { moe_.synchronize(); }));
    EXPECT_EQ(nan_as(-1, y_.read()),
              tabulate<float>(tokens, hidden, [&](int t, int) { return t < live_tokens() ? -1 : 0; }));
  }

 private:
  int live_tokens() const { return (3 * step_ + rank_) % (tokens + 1); }
  int chosen(int token, int choice) const {
    return static_cast<int>((detail::mix(step_ + 10 * rank_, token) + choice) % experts);
  }
  float x(int token, int column) const {
    return static_cast<float>(detail::mix(step_ + rank_, token * hidden + column) % 7) - 3;
  }

  executor exec_;
  int rank_;  // whose batch it has
  layer_case layer_;
  int step_ = 0;
  dispatcher<float, executor> moe_;
  scaling_experts scale_;
  plan plan_;
  array<std::int32_t> live_{exec_, 1}, ids_{exec_, std::int64_t{tokens} * k};
  array<float> weights_{exec_, ids_.view().size}, dw_{exec_, ids_.view().size};
  array<float> logits_{exec_, std::int64_t{tokens} * experts}, dlogits_{exec_, logits_.view().size};
  array<float> x_{exec_, std::int64_t{tokens} * hidden}, y_{exec_, x_.view().size},
      dx_{exec_, x_.view().size};
};

TEST_F(FixedSizes, ALayerFollowsNewRoutingAndLiveCounts) {
  on_ranks(3, [](const executor& exec, thread_transport& world) {
    fixed_layer layer(exec, world, false);
    for (int step = 0; step < 3; ++step) {
      layer.load(step);
      layer.step();
      layer.check();
    }
  });
}

#if HMOE_TEST_CUDA
TEST_F(FixedSizes, AWholeLayerIsCapturedOnceAndReplayed) {
  for (const auto& job : {std::pair{1, path::planned},
                          {2, path::planned},
                          {3, path::planned},
                          {1, path::direct},
                          {2, path::direct},
                          {3, path::direct},
                          {2, path::shared}}) {
    on_ranks(job.first, [&](const executor& exec, thread_transport& world) {
      fixed_layer layer(exec, world, job.first == 2, job.second);
      layer.load(0);
      layer.step();
      layer.check();
      cudaGraph_t graph = nullptr;
      cudaGraphExec_t replay = nullptr;
      ASSERT_EQ(cudaStreamBeginCapture(exec.stream(), cudaStreamCaptureModeThreadLocal), cudaSuccess);
      layer.step();
      ASSERT_EQ(cudaStreamEndCapture(exec.stream(), &graph), cudaSuccess);
      ASSERT_EQ(cudaGraphInstantiate(&replay, graph, 0), cudaSuccess);
      for (int step = 1; step < 5; ++step) {
        layer.load(step);
        ASSERT_EQ(cudaGraphLaunch(replay, exec.stream()), cudaSuccess);
        layer.check();
      }
      layer.expect_failure_after_a_new_placement([&] { cudaGraphLaunch(replay, exec.stream()); });
      cudaGraphExecDestroy(replay);
      cudaGraphDestroy(graph);
    });
  }
}
#endif

}  // namespace
}  // namespace hmoe::test
