#include "routing/batch.hpp"

namespace hmoe::test {
namespace {

using RoutingGraph = on_device;

TEST_F(RoutingGraph, ReplaysWithNewLogitsLiveCountAndStep) {
  const auto work = [](const staged& batch) {
    batch.run(gates::dense_to_sparse{});
    apply_capacity(batch.exec, {.experts = 16, .keep = keep_order::highest_weight}, batch.choices);
    compute_loss(batch.exec, losses::balance{}, batch.logits, batch.choices, batch.scalar.data(),
                 batch.options);
    route_backward(batch.exec, gates::dense_to_sparse{}, batch.logits, batch.choices, batch.choices.weights,
                   batch.logits_gradient(), batch.options);
  };
  staged captured(sample::random(30, 16, 3).in_training());
  const array<std::int32_t> live(captured.exec, 1);
  const array<std::int64_t> step(captured.exec, 1);
  captured.choices.live_tokens = live.data();
  captured.options.step_offset = step.data();

  cudaGraph_t graph = nullptr;
  cudaGraphExec_t replay = nullptr;
  ASSERT_EQ(cudaStreamBeginCapture(captured.exec.stream(), cudaStreamCaptureModeGlobal), cudaSuccess);
  work(captured);
  ASSERT_EQ(cudaStreamEndCapture(captured.exec.stream(), &graph), cudaSuccess);
  ASSERT_EQ(cudaGraphInstantiate(&replay, graph, 0), cudaSuccess);

  for (const int tokens : {30, 11}) {
    sample data = sample::random(30, 16, 3, tokens).in_training();
    upload(captured.exec, captured.logits.data, data.logits);
    upload(captured.exec, live.data(), {tokens});
    upload(captured.exec, step.data(), {std::int64_t{tokens}});
    ASSERT_EQ(cudaGraphLaunch(replay, captured.exec.stream()), cudaSuccess);

    std::fill(data.mask.begin() + tokens, data.mask.end(), 0);
    data.options.step += tokens;
    const staged direct(data);
    work(direct);
    EXPECT_EQ(captured.ids.read(), direct.ids.read());
    EXPECT_EQ(captured.gradient.read(), direct.gradient.read());
    EXPECT_EQ(captured.scalar.read(), direct.scalar.read());
  }
  cudaGraphExecDestroy(replay);
  cudaGraphDestroy(graph);
}

}  // namespace
}  // namespace hmoe::test
