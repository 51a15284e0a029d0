// CUDA's errors and memory, as exceptions and memory resources.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <memory_resource>
#include <new>

#include <hmoe/detail/core/process.hpp>
#include <hmoe/detail/values/require.hpp>

namespace hmoe::detail {

inline const char* cuda_remedy(cudaError_t status) {
  switch (status) {
    case cudaErrorNoDevice:
    case cudaErrorInvalidDevice:
      return " Check CUDA_VISIBLE_DEVICES and nvidia-smi, or use host_executor.";
    case cudaErrorInsufficientDriver:
    case cudaErrorStubLibrary:
    case cudaErrorUnsupportedPtxVersion:
      return " The NVIDIA driver is missing, or older than this CUDA runtime: install a newer one.";
    case cudaErrorDevicesUnavailable:
      return " The GPU is busy or in exclusive mode: give each rank its own, or see nvidia-smi -q -d "
             "COMPUTE.";
    case cudaErrorNoKernelImageForDevice:
      return " The GPU is older than this program was built for: add it to CMAKE_CUDA_ARCHITECTURES (75 or "
             "newer).";
    case cudaErrorIllegalAddress:
      return " Some earlier kernel used a bad pointer: run under compute-sanitizer.";
    default:
      return "";
  }
}

inline void check_cuda(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the user's next check does not find ours
  throw error(errc::backend,
              text("CUDA failed ", doing, ": ", cudaGetErrorString(status), " (", cudaGetErrorName(status),
                   ").", cuda_remedy(status)),
              status);
}

/// Allows allocation while a graph is being captured, which is safe because it enqueues nothing.
class relaxed_capture {
 public:
  relaxed_capture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  relaxed_capture(const relaxed_capture&) = delete;
  relaxed_capture& operator=(const relaxed_capture&) = delete;
  ~relaxed_capture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

/// Device memory on the current GPU, or pinned host memory that kernels can write too.
template <bool Pinned>
class cuda_resource final : public std::pmr::memory_resource {
 public:
  static std::pmr::memory_resource* get() { return &process_wide<cuda_resource>(); }

 private:
  void* do_allocate(std::size_t bytes, std::size_t /*alignment*/) override {
    const relaxed_capture relaxed;
    void* data = nullptr;
    const cudaError_t status = Pinned
                                   ? cudaHostAlloc(&data, bytes, cudaHostAllocPortable | cudaHostAllocMapped)
                                   : cudaMalloc(&data, bytes);
    if (status == cudaErrorMemoryAllocation) {
      cudaGetLastError();
      throw std::bad_alloc();
    }
    check_cuda(status, "to allocate memory");
    return data;
  }
  void do_deallocate(void* data, std::size_t /*bytes*/, std::size_t /*alignment*/) override {
    if (process_.inherited()) return;  // a forked child cannot use CUDA
    const relaxed_capture relaxed;
    // This fails once the runtime has shut down, and then the memory is gone anyway.
    if ((Pinned ? cudaFreeHost(data) : cudaFree(data)) != cudaSuccess) cudaGetLastError();
  }
  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  process_mark process_;
};

inline std::pmr::memory_resource* device_memory() { return cuda_resource<false>::get(); }
inline std::pmr::memory_resource* pinned_memory() { return cuda_resource<true>::get(); }

/// Negative if CUDA cannot tell, as after it has shut down.
inline int current_device() noexcept {
  int device = -1;
  if (cudaGetDevice(&device) != cudaSuccess) cudaGetLastError();
  return device;
}

/// What the null stream means depends on how each file was compiled, so NCCL's would not be the user's.
inline cudaStream_t explicit_stream(cudaStream_t stream) {
#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
  if (stream == nullptr) return cudaStreamPerThread;
#endif
  return stream;
}

/// Names the graph capture that the stream is in; 0 if none.
inline std::uint64_t capture_of(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long id = 0;
  check_cuda(cudaStreamGetCaptureInfo(stream, &status, &id), "to query the stream");
  return status == cudaStreamCaptureStatusNone ? 0 : id + 1;
}

/// Whether everything enqueued on the stream has finished.
inline bool stream_idle(cudaStream_t stream) {
  const cudaError_t status = cudaStreamQuery(stream);
  if (status == cudaErrorNotReady) return false;
  check_cuda(status, "in work on the stream");
  return true;
}

}  // namespace hmoe::detail
