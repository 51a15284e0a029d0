// Faults that only a GPU has, and the ranges that profilers see.
#include <nvtx3/nvToolsExt.h>

#include <cmath>

#include <hmoe/detail/comm/watchdog.hpp>

#include "faults/scene.hpp"

namespace hmoe::test {
namespace {

using Gpu = on_device;

/// What a profiler would see of this thread: "name(" for a push, and ")" for a pop.
thread_local std::string nvtx_ranges;

/// NVTX calls this, as it would a profiler's library, before its first range.
int attach_profiler(NvtxGetExportTableFunc_t export_table) {
  const auto* const callbacks =
      static_cast<const NvtxExportTableCallbacks*>(export_table(NVTX_ETID_CALLBACKS));
  NvtxFunctionTable table = nullptr;
  unsigned size = 0;
  callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &table, &size);
  *table[NVTX_CBID_CORE_RangePushA] = reinterpret_cast<NvtxFunctionPointer>(+[](const char* name) {
    nvtx_ranges += std::string(name) + "(";
    return 0;
  });
  *table[NVTX_CBID_CORE_RangePop] = reinterpret_cast<NvtxFunctionPointer>(+[] {
    nvtx_ranges += ")";
    return 0;
  });
  return 1;
}
[[maybe_unused]] const auto profiler = InitializeInjectionNvtx2_fnptr = attach_profiler;

TEST_F(Gpu, EachCallIsAnNvtxRange) {
  const executor exec = make_executor();
  const layer_case layer = small_layer({}, 1);
  auto moe = make_dispatcher<float>(exec, layer.options);
  nvtx_ranges.clear();
  round_trip(exec, layer, 0).check(moe);
  EXPECT_EQ(nvtx_ranges, "plan()dispatch()combine()");
}

TEST_F(Gpu, AHostExecutorRefusesDeviceMemory) {
  const array<float> on_gpu_memory(make_executor(), 4);
  std::vector<float> host(4);
  detail::single_rank_transport alone;
  auto comm = make_communicator(host_executor(), alone);
  EXPECT_TRUE(refuses({"send is not host memory", "cuda_executor"},
                      [&] { comm.all_to_all(on_gpu_memory.view(), vector_view{host.data(), 4}); }));
}

TEST_F(Gpu, AnotherDevicesMemoryOrAnotherCurrentDeviceIsRefused) {
  if (gpu_count() < 2) GTEST_SKIP() << "needs two GPUs";
  const layer_case layer = small_layer({}, 1);
  const round_trip elsewhere(make_executor(1), layer, 0);
  const executor exec = make_executor(0);
  const round_trip trip(exec, layer, 0);
  auto moe = make_dispatcher<float>(exec, layer.options);
  EXPECT_TRUE(refuses({"ids is on GPU 1, but the executor runs on GPU 0"}, [&] { elsewhere.check(moe); }));
  cudaSetDevice(1);
  EXPECT_TRUE(refuses({"call cudaSetDevice(0)"}, [&] { trip.check(moe); }));
  cudaSetDevice(0);
  trip.check(moe);
}

TEST_F(Gpu, KernelsGiveUpAloneAndLeaveNaN) {
  layer_case layer = small_layer({.timeout = short_timeout}, 2);
  layer.options.sizing = sizing::fixed;
  std::latch over(2);
  on_ranks(2, [&](const executor& exec, thread_transport& world) {
    const round_trip trip(exec, layer, world.rank());
    const strided<float> output(exec, layer.tokens[0], layer.options.hidden, unwritten);
    auto moe = make_dispatcher<float>(exec, world, layer.options);
    trip.check(moe);
    const plan made = moe.plan(trip.inputs.chosen());
    if (world.rank() == 0) {
      const detail::stopwatch watch;
      moe.combine(made, moe.dispatch(made, trip.inputs.x.view()).rows(), output.view());
      EXPECT_EQ(cudaStreamSynchronize(exec.stream()), cudaSuccess);  // the user's wait, with no deadline
      EXPECT_TRUE(fails_with(errc::timeout, {"for rank 1 (node ", "in dispatch"}, [&] { moe.status(); }));
      EXPECT_LT(watch.elapsed(), short_timeout + grace);
      for (const float value : output.read()) EXPECT_TRUE(std::isnan(value));
    }
    over.arrive_and_wait();
  });
}

TEST_F(Gpu, AKernelThatSpinsWhileTheHostIsSuspendedGoesOn) {
  // Stands in for SIGSTOP, which stops the watchdog and the late rank, but not a kernel.
  struct suspension final : detail::watched {
    std::latch over{1};
    void look() noexcept override {
      if (over.try_wait()) return;
      std::this_thread::sleep_for(1.2 * short_timeout);
      over.count_down();
    }
    void watch_ended() noexcept override {}
  } stop;
  starting_line built(2);
  on_ranks(2, [&](const executor& exec, thread_transport& world) {
    const array<float> mine(exec, std::vector{1.0F + world.rank()}), all(exec, 2);
    auto comm = make_communicator(exec, world, {.timeout = short_timeout});
    built.wait();
    if (world.rank() == 1) {
      detail::watchdog::add(stop);
      stop.over.wait();
      detail::watchdog::remove(stop);
    }
    comm.all_gather(mine.view(), all.view());
    EXPECT_EQ(all.read(), (std::vector<float>{1, 2}));
    comm.barrier();
  });
}

TEST_F(Gpu, AThreadRanksExceptionEndsItsPeersKernels) {
  if (share_a_gpu(2)) GTEST_SKIP() << "needs two GPUs";
  starting_line built(2);
  const auto job = [&](const executor& exec, thread_transport& world) {
    const array<float> mine(exec, 1), all(exec, 2);
    auto comm = make_communicator(exec, world);
    built.wait();
    if (world.rank() == 1) throw std::domain_error("no data");
    comm.all_gather(mine.view(), all.view());
    EXPECT_TRUE(detail::poll_for(detail::default_timeout / 2, [&] { return backend_of(exec).idle(); }));
    EXPECT_TRUE(fails_with(errc::backend, {"rank 1", "no data"}, [&] { comm.synchronize(); }));
  };
  EXPECT_THROW(on_ranks(2, job), std::domain_error);
}

TEST_F(Gpu, ALateThreadDoesNotWaitForItsPeersGpuWhenItLetsGo) {
  if (gpu_count() < 2) GTEST_SKIP() << "needs two GPUs";
  const layer_case layer = small_layer({.timeout = short_timeout}, 2);
  on_ranks(2, [&](const executor& exec, thread_transport& world) {
    const round_trip trip(exec, layer, world.rank());
    auto next = make_dispatcher<float>(exec, world, layer.options);
    {
      const auto old = make_dispatcher<float>(exec, world, layer.options);
      // It is then the last to hold rank 0's windows, while rank 0's GPU is waiting for it.
      if (world.rank() == 1) std::this_thread::sleep_for(short_timeout / 3);
    }
    trip.check(next);
  });
}

TEST_F(Gpu, ErrorsNameARemedyAndKeepTheNativeCode) {
  for (const auto& [status, remedy] : {std::pair{cudaErrorDevicesUnavailable, "busy or in exclusive mode"},
                                       {cudaErrorNoKernelImageForDevice, "CMAKE_CUDA_ARCHITECTURES"},
                                       {cudaErrorInsufficientDriver, "install a newer one"}}) {
    try {
      detail::check_cuda(status, "to launch a kernel");
      ADD_FAILURE() << "nothing was thrown";
    } catch (const error& failure) {
      EXPECT_EQ(failure.native_code(), status);
      EXPECT_TRUE(mentions(failure.what(), {"to launch a kernel", remedy}));
    }
  }
}

}  // namespace
}  // namespace hmoe::test
