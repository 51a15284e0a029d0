// The generic steps, over a whole grid or chained within one block of any number of warps.
#pragma once

#include <cstdint>

#include <hmoe/detail/core/steps.hpp>
#include <hmoe/detail/kernels/grid.cuh>
#include <hmoe/detail/kernels/ranking.cuh>

namespace hmoe::detail::kernels {

inline constexpr int step_threads = 256;

template <class Body>
__global__ void __launch_bounds__(step_threads)
    each_in_grid(const __grid_constant__ limited_step<each_step<Body>> step) {
  const std::int64_t size = step.live_size();
  for (std::int64_t i = thread_index(); i < size; i += thread_count()) step.whole.body(i);
}

/// For an `each_step` or a `few_step`. As in the others, `size` may be less than the step's own.
template <class Step>
__device__ void step_in_block(const Step& step, std::int64_t size) {
#pragma unroll 1
  for (std::int64_t i = threadIdx.x; i < size; i += blockDim.x) step.body(i);
}

/// A lane's sum with the lanes before it.
__device__ inline std::int32_t scan_warp(std::int32_t value) {
#pragma unroll
  for (int distance = 1; distance < warp_size; distance *= 2) {
    const std::int32_t earlier = __shfl_up_sync(whole_warp, value, distance);
    value = saturating_add{}(value, lane_index() >= distance ? earlier : 0);
  }
  return value;
}

/// A thread's sum with the threads before it. `carried` is added, and becomes the block's total.
__device__ inline std::int32_t scan_block(std::int32_t value, std::int32_t& carried) {
  __shared__ std::int32_t of_warps[warp_size];
  const int warp = static_cast<int>(threadIdx.x) / warp_size;
  value = scan_warp(value);
  if (lane_index() == warp_size - 1) of_warps[warp] = value;
  __syncthreads();
  const std::int32_t warps =
      scan_warp(lane_index() * warp_size < static_cast<int>(blockDim.x) ? of_warps[lane_index()] : 0);
  const std::int32_t before = __shfl_sync(whole_warp, warps, larger(warp - 1, 0));
  value = saturating_add{}(saturating_add{}(carried, warp == 0 ? 0 : before), value);
  carried = saturating_add{}(carried, __shfl_sync(whole_warp, warps, warp_size - 1));
  __syncthreads();
  return value;
}

template <class Value>
__device__ void step_in_block(const scan_step<Value>& step, std::int64_t size) {
  if (threadIdx.x == 0) step.sums[0] = 0;
  // One warp needs no barrier.
  const bool in_warp = size <= warp_size;
  if (in_warp && threadIdx.x >= warp_size) return;
  std::int32_t carried = 0;
#pragma unroll 1
  for (std::int64_t first = 0; first < size; first += blockDim.x) {
    const std::int64_t i = first + threadIdx.x;
    const std::int32_t value = i < size ? step.value(i) : 0;
    const std::int32_t sum = in_warp ? scan_warp(value) : scan_block(value, carried);
    if (i < size) step.sums[i + 1] = sum;
  }
}

template <class Key>
__device__ void step_in_block(const rank_step<Key>& step, std::int64_t size) {
  rank_range(step, 0, size, step.counts);
}

template <class Body>
__device__ void step_in_block(const settle_step<Body>& step, std::int64_t size) {
  bool changed = true;
  for (std::int32_t round = 0; round < step.most_rounds && changed; ++round) {
    changed = false;
    for (std::int32_t phase = 0; phase < step.phases; ++phase) {
      bool own = false;
      for (std::int64_t i = threadIdx.x; i < size; i += blockDim.x) own |= step.body(phase, i);
      changed |= __syncthreads_or(own) != 0;
    }
  }
}

template <class Step>
__device__ void step_in_block(const limited_step<Step>& step, std::int64_t /*size*/) {
  step_in_block(step.whole, step.live_size());
}

/// Steps as one argument of a kernel. Those that are not `chosen` are left out.
template <class... Steps>
struct step_chain {
  __device__ void run() const {}
};

template <class First, class... Rest>
struct step_chain<First, Rest...> {
  First first;
  bool chosen;
  step_chain<Rest...> rest;

  __device__ void run() const {
    if (chosen) {
      step_in_block(first, first.size);
      __syncthreads();
    }
    rest.run();
  }
};

template <class Chain>
__global__ void __launch_bounds__(most_block_threads, 1) steps_in_block(const __grid_constant__ Chain chain) {
  chain.run();
}

}  // namespace hmoe::detail::kernels
