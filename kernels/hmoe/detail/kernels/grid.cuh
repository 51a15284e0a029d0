// Where a thread sits in its grid, in 64 bits.
#pragma once

#include <cstdint>

namespace hmoe::detail::kernels {

inline constexpr int warp_size = 32;
inline constexpr int most_block_threads = 1024;
inline constexpr unsigned whole_warp = 0xffffffffU;

__device__ inline std::int64_t thread_index() { return std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
__device__ inline std::int64_t thread_count() { return std::int64_t{gridDim.x} * blockDim.x; }
__device__ inline std::int64_t warp_index() { return thread_index() / warp_size; }
__device__ inline std::int64_t warp_count() { return thread_count() / warp_size; }
__device__ inline int lane_index() { return static_cast<int>(threadIdx.x) % warp_size; }

/// Keeps the compiler from putting off a value's load until its use. Nothing waits here.
__device__ inline void load_now(std::int32_t value) { asm volatile("" ::"r"(value)); }
__device__ inline void load_now(const void* value) { asm volatile("" ::"l"(value)); }

}  // namespace hmoe::detail::kernels
