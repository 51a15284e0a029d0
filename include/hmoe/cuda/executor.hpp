/// @file
/// The executor for CUDA GPUs.
#pragma once

#include <memory>
#include <memory_resource>

#include <hmoe/core/executor.hpp>
#include <hmoe/detail/cuda/backend.hpp>

namespace hmoe {

/// Enqueues work on a stream of the GPU that is current at construction. Views must be in that GPU's memory.
///
/// Threads may share one, and then share its stream. With `cudaStreamPerThread`, or the null stream under
/// `--default-stream per-thread`, each call's work goes to the calling thread's own stream.
class cuda_executor : public detail::executor_handle<detail::cuda_backend> {
 public:
  /// `memory` gives device memory for workspaces, plans and scratch space (`cudaMalloc` by default), and must
  /// outlive everything made with the executor. Every thread that uses the executor calls it.
  explicit cuda_executor(cudaStream_t stream, std::pmr::memory_resource* memory = detail::device_memory())
      : executor_handle(std::make_shared<detail::cuda_backend>(detail::explicit_stream(stream), memory)) {
    detail::require(memory != nullptr, "memory is a null pointer.");
  }

  /// The stream that work goes to.
  cudaStream_t stream() const { return backend_of(*this).stream(); }

  /// Moves later work to another stream, for every copy of this executor and everything made with it.
  /// The caller makes the new stream wait for the old one, and lets no other thread be in a call meanwhile.
  void set_stream(cudaStream_t stream) const {
    backend_of(*this).set_stream(detail::explicit_stream(stream));
  }
};

}  // namespace hmoe
