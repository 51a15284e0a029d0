// Allocating, copying and waiting, under the same names for both executors. A GPU's copies are enqueued on
// its executor's stream.
#pragma once

#include <concepts>
#include <cstdint>
#include <cstring>
#include <memory>
#include <new>

#include <hmoe/hmoe.hpp>
#if HMOE_WITH_CUDA
#include <hmoe/cuda.cuh>
#endif

#include "common/text.hpp"

namespace hmoe::bench {

template <class Executor>
inline constexpr bool runs_on_host = std::same_as<Executor, host_executor>;

enum class memory_kind : std::uint8_t {
  executor,  ///< Where the executor's views must be.
  staging,   ///< Host memory that the executor can reach too; for a GPU it is pinned.
};

using allocation = std::unique_ptr<void, void (*)(void*)>;

inline error no_room_for(std::int64_t bytes) {
  return {errc::out_of_memory,
          text("out of memory: asked for ", bytes, " bytes for the tool's own arrays; try smaller sizes.")};
}

inline allocation allocate(const host_executor& /*exec*/, std::int64_t bytes, memory_kind /*kind*/) {
  // As cudaMalloc aligns, which is also whole cache lines.
  static constexpr std::align_val_t alignment{256};
  if (bytes <= 0) return {nullptr, nullptr};
  void* const data = bytes > limits::bytes ? nullptr : ::operator new(bytes, alignment, std::nothrow);
  if (data == nullptr) throw no_room_for(bytes);
  return {data, [](void* block) { ::operator delete(block, alignment); }};
}

/// Within the executor's memory, or between it and the host's.
inline void copy_bytes(const host_executor& /*exec*/, void* to, const void* from, std::int64_t bytes) {
  if (bytes > 0) std::memcpy(to, from, bytes);
}
inline void zero_bytes(const host_executor& /*exec*/, void* to, std::int64_t bytes) {
  if (bytes > 0) std::memset(to, 0, bytes);
}
inline bool is_idle(const host_executor& /*exec*/) { return true; }
/// It has no deadline, so the executor's work must not depend on another rank.
inline void wait_for(const host_executor& /*exec*/) {}

#if HMOE_WITH_CUDA
allocation allocate(const cuda_executor& exec, std::int64_t bytes, memory_kind kind);
void copy_bytes(const cuda_executor& exec, void* to, const void* from, std::int64_t bytes);
void zero_bytes(const cuda_executor& exec, void* to, std::int64_t bytes);
bool is_idle(const cuda_executor& exec);
void wait_for(const cuda_executor& exec);
#endif

}  // namespace hmoe::bench
