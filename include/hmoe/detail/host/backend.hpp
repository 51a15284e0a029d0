// The host executor's state: threads, memory and scratch space.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory_resource>

#include <hmoe/detail/core/host_pointer.hpp>
#include <hmoe/detail/core/memory.hpp>
#include <hmoe/detail/core/per_thread.hpp>
#include <hmoe/detail/values/require.hpp>

#if defined(__x86_64__) && !defined(__CUDA_ARCH__)
#include <cpuid.h>
#endif

namespace hmoe::detail {

inline bool cpu_has_avx2() {
#if defined(__x86_64__) && !defined(__CUDA_ARCH__)
  // Older clang's __builtin_cpu_supports does not know F16C.
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
         __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
#else
  return false;
#endif
}

inline bool cpu_has_avx512() {
#if defined(__x86_64__) && !defined(__CUDA_ARCH__)
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
#else
  return false;
#endif
}

class host_io;
struct host_sharing;
template <class Backend>
class thread_queue;

/// See detail/core/backend.hpp.
class host_backend {
 public:
  using device_io = host_io;
  using sharing = host_sharing;
  using async_queue = thread_queue<host_backend>;

  static constexpr const char* name = "host";
  static constexpr bool host_can_read = true;
  static constexpr bool asynchronous = false;
  static constexpr bool freeing_waits = false;
  static constexpr bool windows_cross_links = false;
  static constexpr std::int64_t small_step_size = 1;

  host_backend(int threads, bool vectorize, std::pmr::memory_resource* memory)
      : threads_(threads), avx2_(vectorize && cpu_has_avx2()), memory_(memory) {}

  int threads() const { return threads_; }
  bool avx2() const { return avx2_; }
  std::pmr::memory_resource* memory() const { return memory_; }
  /// Memory that the host reads, and that copies to and from the executor are fastest with.
  static std::pmr::memory_resource* host_memory() { return std::pmr::new_delete_resource(); }
  /// The calling thread's.
  scratch_stack& scratch() { return callers_.own(memory_).scratch; }

  /// Copies within the executor's memory, or between it and the host's.
  static void copy(void* to, const void* from, std::int64_t bytes) {
    if (bytes > 0) std::memcpy(to, from, bytes);
  }
  static void zero(void* to, std::int64_t bytes) {
    if (bytes > 0) std::memset(to, 0, bytes);
  }

  // Host work is done when its call returns.
  static bool idle() { return true; }
  static void synchronize() {}
  static bool capturing() { return false; }

  void check_pointer(const char* argument, const void* pointer) {
    caller& own = callers_.own(memory_);
    if (std::ranges::find(own.readable, pointer) != own.readable.end()) return;
    require(is_host_pointer(pointer), argument,
            " is not host memory (a device pointer, or freed?), but the executor is a host_executor; "
            "use a cuda_executor for device memory.");
    own.readable[own.next_readable++ % own.readable.size()] = pointer;
  }

 private:
  /// Enough for a layer's buffers, so that a steady loop makes no system call.
  static constexpr std::size_t remembered_pointers = 16;

  struct caller {
    explicit caller(std::pmr::memory_resource* memory) : scratch(memory, scratch_stack::always) {}
    static bool idle() { return true; }

    scratch_stack scratch;
    std::array<const void*, remembered_pointers> readable{};
    std::size_t next_readable = 0;
  };

  int threads_;
  bool avx2_;
  std::pmr::memory_resource* memory_;
  per_thread<caller> callers_;
};

}  // namespace hmoe::detail
