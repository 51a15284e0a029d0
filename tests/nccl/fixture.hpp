// Four ranks under mpirun, each on its GPU.
#pragma once

#include <memory>

#include <hmoe/transport/nccl_over_mpi.hpp>

#include "support/mpi_job.hpp"
#include "support/small_layer.hpp"

namespace hmoe::test {

class on_four_gpus : public testing::Test {
 protected:
  static constexpr int ranks = 4;

  void SetUp() override { ASSERT_EQ(world_size(), ranks) << "start this with mpirun -n 4"; }

  static topology two_by_two() { return topology::from_sizes({2, 2}); }

  /// Whether the first two ranks' GPUs reach each other.
  static bool peer_access() {
    int reachable = 1;
    if (gpu_count() > 1) cudaDeviceCanAccessPeer(&reachable, 0, 1);
    return reachable != 0;
  }

  int rank = world_rank();
  executor exec = make_executor(rank);
};

/// A whole layer, captured once it has been warmed up.
class captured_layer {
 public:
  captured_layer(const executor& exec, float_dispatcher& moe, const round_trip& trip)
      : stream_(exec.stream()) {
    trip.check(moe);
    cudaGraph_t graph = nullptr;
    detail::check_cuda(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal), "to begin a capture");
    plan_ = trip.enqueue(moe);
    detail::check_cuda(cudaStreamEndCapture(stream_, &graph), "to end a capture");
    detail::check_cuda(cudaGraphInstantiate(&runnable_, graph, 0), "to instantiate a graph");
    cudaGraphDestroy(graph);
  }
  captured_layer(const captured_layer&) = delete;
  captured_layer& operator=(const captured_layer&) = delete;
  ~captured_layer() { cudaGraphExecDestroy(runnable_); }

  void replay() const { detail::check_cuda(cudaGraphLaunch(runnable_, stream_), "to launch a graph"); }

 private:
  cudaStream_t stream_;
  plan plan_;
  cudaGraphExec_t runnable_ = nullptr;
};

}  // namespace hmoe::test
