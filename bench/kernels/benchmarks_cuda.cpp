// The benchmarks on a GPU, replayed in a graph so that launching from the host is not what is measured.
#include <memory>
#include <type_traits>

#include "common/gpu.hpp"
#include "kernels/gates.hpp"
#include "kernels/rows.hpp"

namespace hmoe::bench {
namespace {

void check(cudaError_t status) { check_cuda(status, "to time a kernel"); }

std::shared_ptr<std::remove_pointer_t<cudaEvent_t>> timing_event() {
  cudaEvent_t made = nullptr;
  check(cudaEventCreate(&made));
  return {made, cudaEventDestroy};
}

struct cuda_device {
  int repeats;  ///< In one graph, to hide the graph's own launch.
  std::shared_ptr<gpu_stream> owner = std::make_shared<gpu_stream>();
  cuda_executor exec = owner->exec;
  const char* name = "cuda";

  timer time(const std::function<void()>& work) const {
    work();
    const auto replay = capture(exec, [&] {
      for (int i = 0; i < repeats; ++i) work();
    });
    replay();  // the first launch uploads the graph
    // `work` owns the memory that the graph uses.
    return [*this, work, replay, start = timing_event(), stop = timing_event()] {
      check(cudaEventRecord(start.get(), exec.stream()));
      replay();
      check(cudaEventRecord(stop.get(), exec.stream()));
      check(cudaEventSynchronize(stop.get()));
      float milliseconds = 0;
      check(cudaEventElapsedTime(&milliseconds, start.get(), stop.get()));
      return milliseconds * 1e-3 / repeats;
    };
  }
};

}  // namespace

void add_gpu_benchmarks(const suite_settings& settings) {
  const cuda_device device{.repeats = settings.quick ? 1 : 10};
  add_gate_benchmarks(settings, device);
  add_plan_benchmarks(settings, device);
  add_growth_benchmarks(settings, device);
  for (const std::int64_t tokens : {128, 8192}) add_row_benchmarks(settings, device, tokens);
  add_step_benchmark(settings, device);
  add_layout_benchmarks(settings, device);
}

}  // namespace hmoe::bench
