// Atomics on plain memory, for the host and the GPU.
#pragma once

#include <cstdint>
#include <type_traits>

#include <hmoe/core/config.hpp>

#ifdef __CUDACC__
#include <cuda/atomic>
#endif

namespace hmoe::detail {

// These two order memory between GPUs, and between a GPU and the host.

HMOE_HOST_DEVICE inline void store_release(std::uint64_t* target, std::uint64_t value) {
#ifdef __CUDA_ARCH__
  cuda::atomic_ref<std::uint64_t, cuda::thread_scope_system>(*target).store(value,
                                                                            cuda::memory_order_release);
#else
  __atomic_store_n(target, value, __ATOMIC_RELEASE);
#endif
}

HMOE_HOST_DEVICE inline std::uint64_t load_acquire(const std::uint64_t* source) {
#ifdef __CUDA_ARCH__
  return cuda::atomic_ref<std::uint64_t, cuda::thread_scope_system>(*const_cast<std::uint64_t*>(source))
      .load(cuda::memory_order_acquire);
#else
  return __atomic_load_n(source, __ATOMIC_ACQUIRE);
#endif
}

// Integer sums and extremes are the same in any order, so these keep results repeatable.

/// The type that CUDA's atomics take for an integer of ours.
template <class Integer>
using atomic_word = std::conditional_t<sizeof(Integer) == sizeof(int), Integer, unsigned long long>;

template <class Integer>
HMOE_HOST_DEVICE void atomic_add(Integer* target, std::type_identity_t<Integer> value) {
#ifdef __CUDA_ARCH__
  atomicAdd(reinterpret_cast<atomic_word<Integer>*>(target), static_cast<atomic_word<Integer>>(value));
#else
  __atomic_fetch_add(target, value, __ATOMIC_RELAXED);
#endif
}

template <class Integer>
  requires(sizeof(Integer) == sizeof(int) || std::is_unsigned_v<Integer>)
HMOE_HOST_DEVICE void atomic_min(Integer* target, std::type_identity_t<Integer> value) {
#ifdef __CUDA_ARCH__
  atomicMin(reinterpret_cast<atomic_word<Integer>*>(target), static_cast<atomic_word<Integer>>(value));
#else
  Integer seen = __atomic_load_n(target, __ATOMIC_RELAXED);
  while (value < seen &&
         !__atomic_compare_exchange_n(target, &seen, value, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
#endif
}

}  // namespace hmoe::detail
