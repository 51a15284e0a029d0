// The generic steps, over a whole grid or chained within one block.
#pragma once

#include <cub/block/block_scan.cuh>

#include <cstdint>

#include <hmoe/detail/core/steps.hpp>
#include <hmoe/detail/kernels/grid.cuh>
#include <hmoe/detail/kernels/ranking.cuh>

namespace hmoe::detail::kernels {

template <class Body>
__global__ void __launch_bounds__(step_threads) each_in_grid(each_step<Body> step) {
  for (std::int64_t i = thread_index(); i < step.size; i += thread_count()) step.body(i);
}

template <class Body>
__device__ void step_in_block(const each_step<Body>& step) {
  for (std::int64_t i = threadIdx.x; i < step.size; i += step_threads) step.body(i);
}

template <class Value>
__device__ void step_in_block(const scan_step<Value>& step) {
  using scanner = cub::BlockScan<std::int32_t, step_threads>;
  __shared__ typename scanner::TempStorage storage;
  std::int32_t carried = 0;
  for (std::int64_t first = 0; first < step.size; first += step_threads) {
    const std::int64_t i = first + threadIdx.x;
    std::int32_t before = 0;
    std::int32_t total = 0;
    scanner(storage).ExclusiveScan(i < step.size ? step.value(i) : 0, before, 0, saturating_add{}, total);
    if (i < step.size) step.sums[i] = saturating_add{}(carried, before);
    carried = saturating_add{}(carried, total);
    __syncthreads();
  }
  if (threadIdx.x == 0) step.sums[step.size] = carried;
}

template <class Key>
__device__ void step_in_block(const rank_step<Key>& step) {
  rank_range(step, 0, step.size, step.counts);
}

template <class Step>
__device__ void step_in_block(const limited_step<Step>& step) {
  step_in_block(step.live_part());
}

/// It is launched as one block, so ptxas need not spill to make room for more.
template <class... Steps>
__global__ void __launch_bounds__(step_threads, 1) steps_in_block(Steps... steps) {
  ((step_in_block(steps), __syncthreads()), ...);
}

}  // namespace hmoe::detail::kernels
