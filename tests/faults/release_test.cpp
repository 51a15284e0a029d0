// What becomes of an object's memory after a failure.
#include <cmath>

#include "faults/scene.hpp"
#include "support/counted_memory.hpp"

namespace hmoe::test {
namespace {

using Release = on_device;

TEST_F(Release, OnlyWhatALateMessageCanReachIsKept) {
  const layer_case layer = small_layer({.timeout = short_timeout, .windows = false}, 2);
  starting_line planned(2);
  on_ranks(2, [&](const executor& exec, thread_transport& inner) {
    const round_trip trip(exec, layer, inner.rank());
    counted_memory memory(backend_of(exec).memory());
    tapped_transport world(inner);
    world.on_abandon = [](bool /*promised*/) { return false; };
    std::int64_t used = 0;
    {
      auto moe = make_dispatcher<float>(with_memory(exec, &memory), world, layer.options);
      const plan made = moe.plan(trip.inputs.chosen());
      moe.synchronize();
      planned.wait();
      world.on_test = [](bool /*done*/) -> bool { throw std::runtime_error("the cable broke."); };
      EXPECT_TRUE(
          fails_with(errc::backend, {"the cable broke."}, [&] { moe.dispatch(made, trip.inputs.x.view()); }));
      backend_of(exec).synchronize();
      used = memory.bytes();
    }
    // The host's messages are in its workspace. A GPU's are in pinned staging.
    EXPECT_EQ(memory.bytes() > 0, !on_gpu);
    EXPECT_LT(memory.bytes(), used);
  });
}

#if HMOE_TEST_CUDA
TEST_F(Release, AfterABarrierTimesOutAllIsFreed) {
  const layer_case layer = small_layer({.timeout = short_timeout}, 2);
  starting_line built(2);
  std::latch failed(1);
  on_ranks(2, [&](const executor& exec, thread_transport& world) {
    const round_trip trip(exec, layer, world.rank());
    const array<float> from(exec, 2), to(exec, 2);
    counted_memory memory(backend_of(exec).memory());
    {
      const executor counted = with_memory(exec, &memory);
      auto moe = make_dispatcher<float>(counted, world, layer.options);
      auto comm = make_communicator(counted, world, layer.options.exchange);
      trip.check(moe);
      built.wait();
      if (world.rank() == 0) {
        comm.all_gather(from.view().slice(0, 1), to.view());
        EXPECT_TRUE(fails_with(errc::timeout, {"for rank 1"}, [&] { comm.synchronize(); }));
        for (const float value : to.read()) EXPECT_TRUE(std::isnan(value));
        failed.count_down();
      }
      failed.wait();
    }
    EXPECT_EQ(memory.bytes(), 0);
  });
}

TEST_F(Release, ABusyStreamsMemoryWaitsForTheNextUseOfItsExecutor) {
  const executor exec = make_executor();
  const layer_case layer = small_layer({}, 1);
  counted_memory memory(backend_of(exec).memory());
  std::optional<executor> counted = with_memory(exec, &memory);
  std::latch may_go_on(1);
  {
    auto moe = make_dispatcher<float>(*counted, layer.options);
    cudaLaunchHostFunc(
        exec.stream(), [](void* latch) { static_cast<std::latch*>(latch)->wait(); }, &may_go_on);
    engine_of(moe).abort_call("a test.");
  }
  const std::int64_t kept = memory.bytes();
  EXPECT_GT(kept, 0);
  may_go_on.count_down();
  backend_of(exec).synchronize();
  // With another executor, nothing says that the resource is still alive.
  make_dispatcher<float>(exec, layer.options);
  EXPECT_EQ(memory.bytes(), kept);
  make_dispatcher<float>(*counted, layer.options);
  counted.reset();
  EXPECT_EQ(memory.bytes(), 0);
}

TEST_F(Release, AStagedCallThatFailsLeavesNaN) {
  starting_line built(2);
  on_ranks(2, [&](const executor& exec, thread_transport& inner) {
    const array<float> from(exec, 2), to(exec, 2);
    tapped_transport world(inner);
    auto comm = make_communicator(exec, world, {.windows = false});
    built.wait();
    world.before_start = [](const batch&) { throw std::runtime_error("the cable broke."); };
    const std::vector<std::int64_t> ones(2, 1);
    std::vector<std::int64_t> counts(2);
    EXPECT_TRUE(fails_with(errc::backend, {"the cable broke."}, [&] {
      if (world.rank() == 0)
        comm.all_to_all(from.view(), to.view());
      else
        comm.all_to_all_v(from.view(), ones, to.view(), counts);
    }));
    for (const float value : to.read()) EXPECT_TRUE(std::isnan(value));
  });
}
#endif

}  // namespace
}  // namespace hmoe::test
