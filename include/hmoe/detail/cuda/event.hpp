// Owners of a CUDA event and a CUDA stream.
#pragma once

#include <cuda_runtime_api.h>

#include <hmoe/detail/cuda/runtime.hpp>

namespace hmoe::detail {

class cuda_event {
 public:
  cuda_event() { check_cuda(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "to make an event"); }
  cuda_event(const cuda_event&) = delete;
  cuda_event& operator=(const cuda_event&) = delete;
  ~cuda_event() {
    if (!process_.inherited() && cudaEventDestroy(event_) != cudaSuccess) cudaGetLastError();
  }

  void record(cudaStream_t stream) const {
    check_cuda(cudaEventRecord(event_, stream), "to record an event");
  }
  /// Holds the stream's later work back until the event.
  void hold(cudaStream_t stream) const {
    check_cuda(cudaStreamWaitEvent(stream, event_, 0), "to join streams");
  }
  bool pending() const noexcept {
    const relaxed_capture relaxed;  // some thread may be capturing, which the query does not disturb
    return cudaEventQuery(event_) == cudaErrorNotReady;
  }

 private:
  process_mark process_;
  cudaEvent_t event_ = nullptr;
};

/// Of the highest priority, so that communication's few blocks start ahead of the compute beside them.
class cuda_stream {
 public:
  cuda_stream() {
    int lowest = 0;
    int highest = 0;
    check_cuda(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "to make a stream");
    check_cuda(cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, highest), "to make a stream");
  }
  cuda_stream(const cuda_stream&) = delete;
  cuda_stream& operator=(const cuda_stream&) = delete;
  ~cuda_stream() {
    if (!process_.inherited() && cudaStreamDestroy(stream_) != cudaSuccess) cudaGetLastError();
  }

  cudaStream_t get() const { return stream_; }

 private:
  process_mark process_;
  cudaStream_t stream_ = nullptr;
};

}  // namespace hmoe::detail
