// Layers that share a dispatcher, and input that a framework rejects on one rank.
#include "support/errors.hpp"
#include "support/small_layer.hpp"

namespace hmoe::test {
namespace {

using PlanTag = on_device;

TEST_F(PlanTag, RanksInDifferentLayersAllFailAndCanGoOn) {
  for (const bool windows : {true, false}) {
    const layer_case layer = small_layer({.windows = windows}, 3);
    on_ranks(3, [&](const executor& exec, thread_transport& world) {
      auto moe = make_dispatcher<float>(exec, world, layer.options);
      const round_trip step(exec, layer, world.rank());
      EXPECT_TRUE(fails_with(errc::disagreement, {"tag: 7 on ranks 0 and 2, 4294967295 on rank 1."},
                             [&] { moe.plan(step.inputs.chosen(), world.rank() == 1 ? UINT32_MAX : 7); }));
      EXPECT_EQ(moe.plan(step.inputs.chosen(), 7).tokens(), layer.tokens[world.rank()]);
      step.check(moe);
    });
  }
}

TEST_F(PlanTag, FixedSizesReportDifferentLayersToo) {
  layer_case layer = small_layer({}, 2);
  layer.options.sizing = sizing::fixed;
  on_ranks(2, [&](const executor& exec, thread_transport& world) {
    auto moe = make_dispatcher<float>(exec, world, layer.options);
    const round_trip step(exec, layer, world.rank());
    EXPECT_TRUE(fails_with(errc::disagreement, {"the plan's tag"}, [&] {
      moe.plan(step.inputs.chosen(), world.rank());
      moe.synchronize();
    }));
    step.check(moe);
  });
}

TEST_F(PlanTag, ARefusalReachesEveryRankWithItsCause) {
  const layer_case layer = small_layer({}, 3);
  on_ranks(3, [&](const executor& exec, thread_transport& world) {
    auto moe = make_dispatcher<float>(exec, world, layer.options);
    const round_trip step(exec, layer, world.rank());
    EXPECT_TRUE(fails_with(errc::invalid_argument, {"on rank 2", "the ids are text."}, [&] {
      if (world.rank() == 2) moe.refuse_plan("the ids are text.");
      moe.plan(step.inputs.chosen(), 5);
    }));
    step.check(moe);
  });
}

}  // namespace
}  // namespace hmoe::test
