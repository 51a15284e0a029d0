// The backward of combine at the expert: a warp takes a row's dot product with another, and scales the row.
#pragma once

#include <cstdint>

#include <hmoe/detail/kernels/packs.cuh>

namespace hmoe::detail::kernels {

template <class T, bool Aligned>
__global__ void __launch_bounds__(most_row_threads, 1) weigh_rows(weigh_job job) {
  using packed = pack<T, Aligned>;
  constexpr int packs_at_once = Aligned ? 2 : 1;
  constexpr int warp_elements = warp_size * packed::size;
  const int width = static_cast<int>(job.rows.width);
  const std::int64_t live_rows = smaller<std::int64_t>(*job.live_rows, job.rows.rows);
  for (std::int64_t index = warp_index(); index < live_rows; index += warp_count()) {
    T* const row = job.rows.row<T>(index);
    const float weight = job.weights[index];
    float dot = 0;
    for (int start = lane_index() * packed::size; start < width; start += packs_at_once * warp_elements) {
      packed mine[packs_at_once];
      packed others[packs_at_once];
#pragma unroll
      for (int p = 0; p < packs_at_once; ++p) {
        mine[p].load(row, start + p * warp_elements, width);
        if (job.dots != nullptr)
          others[p].load(job.others.row<const T>(index), start + p * warp_elements, width);
      }
#pragma unroll
      for (int p = 0; p < packs_at_once; ++p) {
        float scaled[packed::size];
#pragma unroll
        for (int i = 0; i < packed::size; ++i) {
          dot = __fmaf_rn(mine[p][i], others[p][i], dot);
          scaled[i] = __fmul_rn(weight, mine[p][i]);
        }
        packed::rounded(scaled).store(row, start + p * warp_elements, width);
      }
    }
    for (int distance = warp_size / 2; distance > 0; distance /= 2)
      dot += __shfl_xor_sync(whole_warp, dot, distance);
    if (job.dots != nullptr && lane_index() == 0) job.dots[index] = dot;
  }
}

}  // namespace hmoe::detail::kernels
