// The CUDA executor's state: stream, device, memory and scratch space.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory_resource>
#include <optional>
#include <type_traits>
#include <vector>

#include <hmoe/detail/core/memory.hpp>
#include <hmoe/detail/core/per_thread.hpp>
#include <hmoe/detail/cuda/event.hpp>
#include <hmoe/detail/cuda/rank_threads.hpp>
#include <hmoe/detail/cuda/runtime.hpp>
#include <hmoe/detail/values/integer_math.hpp>

namespace hmoe::detail {

/// Every hmoe kernel in the program, listed before main. CUDA loads a kernel on first use, and that load can
/// wait for a kernel that is spinning on a peer, so windows load them all first.
inline std::vector<const void*>& linked_kernels() {
  static std::vector<const void*> kernels;
  return kernels;
}

template <auto Kernel>
inline const void* const kernel_entry = linked_kernels().emplace_back(reinterpret_cast<const void*>(Kernel));

struct launch_shape {
  std::int64_t blocks = 1;
  int threads = 1;
  std::int64_t shared_bytes = 0;
};

class cuda_io;
struct cuda_sharing;
template <class Backend>
class stream_queue;

/// See detail/core/backend.hpp.
class cuda_backend {
 public:
  using device_io = cuda_io;
  using sharing = cuda_sharing;
  using async_queue = stream_queue<cuda_backend>;

  static constexpr const char* name = "CUDA";
  static constexpr bool host_can_read = false;
  static constexpr bool asynchronous = true;
  static constexpr bool freeing_waits = true;
  static constexpr bool windows_cross_links = true;
  static constexpr std::int64_t small_step_size = 1024;  // the most threads in a block

  cuda_backend(cudaStream_t stream, std::pmr::memory_resource* memory) : stream_(stream), memory_(memory) {
    check_cuda(cudaGetDevice(&device_), "to find a GPU");
    multiprocessors_ = attribute(cudaDevAttrMultiProcessorCount);
    const int architecture =
        attribute(cudaDevAttrComputeCapabilityMajor) * 10 + attribute(cudaDevAttrComputeCapabilityMinor);
    require(architecture >= oldest_architecture, "GPU ", device_, " is sm_", architecture, "; hmoe needs sm_",
            oldest_architecture, " or newer.");
  }

  cudaStream_t stream() const { return stream_; }
  void set_stream(cudaStream_t stream) { stream_ = stream; }
  int device() const { return device_; }
  int multiprocessors() const { return multiprocessors_; }
  std::pmr::memory_resource* memory() const { return memory_; }
  /// Memory that the host reads, and that copies to and from the executor are fastest with.
  static std::pmr::memory_resource* host_memory() { return pinned_memory(); }
  /// The calling thread's.
  scratch_stack& scratch() {
    caller& own = callers_.own(this);
    own.captured = own.captured || capturing();
    return own.scratch;
  }

  /// Enqueues a copy within the executor's memory, or between it and the host's.
  void copy(void* to, const void* from, std::int64_t bytes) const {
    if (bytes > 0) check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_), "to copy");
    mark_own_stream();
  }
  void zero(void* to, std::int64_t bytes) const {
    if (bytes > 0) check_cuda(cudaMemsetAsync(to, 0, bytes, stream_), "to clear memory");
    mark_own_stream();
  }

  bool idle() const { return stream_idle(stream_); }
  void synchronize() const { check_cuda(cudaStreamSynchronize(stream_), "in work on the stream"); }

  bool capturing() const {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    check_cuda(cudaStreamIsCapturing(stream_, &status), "to query the stream");
    return status != cudaStreamCaptureStatusNone;
  }

  void check_pointer(const char* argument, const void* pointer) const {
    int current = 0;
    check_cuda(cudaGetDevice(&current), "to find a GPU");
    require(current == device_, "the current device is GPU ", current, ", but the executor was made on GPU ",
            device_, "; call cudaSetDevice(", device_, ") first.");
    cudaPointerAttributes where{};
    check_cuda(cudaPointerGetAttributes(&where, pointer), "to look up a pointer");
    if (where.type == cudaMemoryTypeManaged) return;
    require(
        where.type == cudaMemoryTypeDevice, argument,
        " is host memory, but the executor is a cuda_executor; copy it to the GPU, or use a host_executor.");
    require(where.device == device_, argument, " is on GPU ", where.device, ", but the executor runs on GPU ",
            device_, ".");
  }

  /// Enqueues `Kernel(arguments...)`. The arguments must have exactly the parameters' types.
  template <auto Kernel, class... Arguments>
  void launch(launch_shape shape, Arguments... arguments) const {
    static_assert(std::is_same_v<decltype(Kernel), void (*)(Arguments...)>);
    if (shape.blocks == 0) return;
    void* pointers[] = {&arguments...};
    check_cuda(cudaLaunchKernel(kernel_entry<Kernel>, dim3(static_cast<unsigned>(shape.blocks)),
                                dim3(shape.threads), pointers, shape.shared_bytes, stream_),
               "to launch a kernel");
    launches_.fetch_add(1, std::memory_order_relaxed);
    mark_own_stream();
  }
  /// So far. Small steps are judged by it.
  std::int64_t launches() const { return launches_; }

  /// Blocks for a grid-stride loop over `items`: no more than a few waves of the GPU.
  std::int64_t blocks_for(std::int64_t items, std::int64_t items_per_block) const {
    return std::min(ceil_div(items, items_per_block),
                    capped() ? block_cap_ : std::int64_t{multiprocessors_} * blocks_per_multiprocessor);
  }

  /// As `blocks_for`, but only as many blocks of `threads` as run at once.
  std::int64_t wave_for(std::int64_t items, std::int64_t items_per_block, int threads) const {
    return std::min(blocks_for(items, items_per_block),
                    std::int64_t{multiprocessors_} * (resident_threads / threads));
  }

  /// Keeps grid-stride loops to this many blocks, and so multiprocessors; 0 lifts the cap.
  void cap_blocks(int blocks) { block_cap_ = blocks; }
  bool capped() const { return block_cap_ > 0; }

 private:
  /// Turing: the oldest that CUDA 13 compiles for.
  static constexpr int oldest_architecture = 75;
  /// Several waves, so that the scheduler evens out blocks of unequal work.
  static constexpr int blocks_per_multiprocessor = 64;

  /// On a multiprocessor, with the 64 registers that a thread of the largest block may have.
  static constexpr int resident_threads = 1024;

  struct caller {
    explicit caller(const cuda_backend* backend)
        : scratch(backend->memory(),
                  [this, backend] { return !captured && idle() && backend->can_free_now(); }) {}
    bool idle() const { return !latest || !latest->pending(); }

    scratch_stack scratch;
    bool captured = false;             ///< Whether a graph may point into `scratch`.
    std::optional<cuda_event> latest;  ///< After the thread's latest work on its own stream.
  };

  /// A thread's own stream runs on after the thread has ended, and nothing else would order that work before
  /// the next user of its scratch space.
  void mark_own_stream() const {
    if (stream() != cudaStreamPerThread || capturing()) return;
    std::optional<cuda_event>& latest = callers_.own(this).latest;
    if (!latest) latest.emplace();
    latest->record(cudaStreamPerThread);
  }

  /// It does not wait for the stream, so a busy one keeps its blocks until the scratch space next grows.
  bool can_free_now() const {
    const relaxed_capture relaxed;
    return gpu_rank_thread::alone_in_process() && idle();
  }

  int attribute(cudaDeviceAttr which) const {
    int value = 0;
    check_cuda(cudaDeviceGetAttribute(&value, which, device_), "to query the GPU");
    return value;
  }

  std::atomic<cudaStream_t> stream_;
  std::pmr::memory_resource* memory_;
  mutable per_thread<caller> callers_;
  mutable std::atomic<std::int64_t> launches_ = 0;
  int device_ = 0;
  int multiprocessors_ = 0;
  int block_cap_ = 0;
};

}  // namespace hmoe::detail
