// The backward of combine at the expert: a block takes a row's dot product with another, and scales the row.
#pragma once

#include <cstdint>

#include <hmoe/detail/kernels/packs.cuh>

namespace hmoe::detail::kernels {

__device__ inline float sum_of_lanes(float value) {
#pragma unroll
  for (int distance = warp_size / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(whole_warp, value, distance);
  return value;
}

/// The dot product's bits depend on the block's size, so that must follow from the row's width alone.
template <class T, bool Aligned>
__global__ void __launch_bounds__(row_threads) weigh_rows(const __grid_constant__ weigh_job job) {
  using packed = pack<T, Aligned>;
  constexpr int packs_at_once = Aligned ? loads_in_flight : 1;
  __shared__ float of_warps[row_threads / warp_size];
  const int block_elements = static_cast<int>(blockDim.x) * packed::size;
  const int width = static_cast<int>(job.rows.width);
  const std::int64_t live_rows = smaller<std::int64_t>(*job.live_rows, job.rows.rows);
  for (std::int64_t index = blockIdx.x; index < live_rows; index += gridDim.x) {
    T* const row = job.rows.row<T>(index);
    const float weight = job.weights[index];
    float dot = 0;
    for (int start = static_cast<int>(threadIdx.x) * packed::size; start < width;
         start += packs_at_once * block_elements) {
      packed mine[packs_at_once];
      packed others[packs_at_once];
#pragma unroll
      for (int p = 0; p < packs_at_once; ++p) {
        mine[p].load(row, start + p * block_elements, width);
        if (job.dots != nullptr)
          others[p].load(job.others.row<const T>(index), start + p * block_elements, width);
      }
#pragma unroll
      for (int p = 0; p < packs_at_once; ++p) {
        float scaled[packed::size];
#pragma unroll
        for (int i = 0; i < packed::size; ++i) {
          dot = __fmaf_rn(mine[p][i], others[p][i], dot);
          scaled[i] = __fmul_rn(weight, mine[p][i]);
        }
        packed::rounded(scaled).store(row, start + p * block_elements, width);
      }
    }
    if (job.dots == nullptr) continue;
    dot = sum_of_lanes(dot);
    if (lane_index() == 0) of_warps[threadIdx.x / warp_size] = dot;
    __syncthreads();
    dot = sum_of_lanes(threadIdx.x * warp_size < blockDim.x ? of_warps[threadIdx.x] : 0);
    if (threadIdx.x == 0) job.dots[index] = dot;
    __syncthreads();
  }
}

}  // namespace hmoe::detail::kernels
