// Combine: a warp sums a piece of the rows at a token's addresses, in float32 and in order.
#pragma once

#include <cstddef>
#include <cstdint>

#include <hmoe/detail/core/steps.hpp>
#include <hmoe/detail/kernels/packs.cuh>

namespace hmoe::detail::kernels {

/// A lane loads up to two packs of each: six 16-byte loads in flight, within 64 registers.
inline constexpr int gathered_rows = 3;

/// `Sum` is a `lane_sum` or a `wide_lane_sum`.
template <class Sum>
__device__ __forceinline__ void sum_pieces(const gather_job& job, std::int64_t pieces) {
  if (has_failed(job)) return;
  using operand = typename Sum::operand;
  // Element-wise loads need a register each while in flight.
  constexpr int rows_at_once = Sum::is_aligned ? gathered_rows : 1;
  const std::int64_t all_pieces = job.where.live_items() * pieces;
  for (std::int64_t index = warp_index(); index < all_pieces; index += warp_count()) {
    const piece_of work(index, pieces);
    if (job.outputs != nullptr && !job.outputs[work.item].has_row()) continue;
    Sum sum(work.piece, static_cast<int>(job.output.width));
    for (int first = 0; first < job.where.per_item; first += warp_size) {
      warp_addresses sources(job.where, job.places, work.item, first);
      if (sources.any_failed()) sum.fail();
      while (sources.any()) {
        operand terms[rows_at_once];
        int loaded = 0;
#pragma unroll
        for (int i = 0; i < rows_at_once; ++i) {
          if (!sources.any()) continue;
          if (job.weighted) terms[i].weight = sources.next_weight();
          if constexpr (Sum::has_wide_terms) terms[i].wide = sources.next_is_staged();
          sum.load(terms[i], sources.take_row());
          ++loaded;
        }
#pragma unroll
        for (int i = 0; i < rows_at_once; ++i) {
          if (i < loaded) sum.add(terms[i]);
        }
      }
    }
    if (job.addend.data != nullptr) {
      operand term;
      sum.load(term, job.addend.row<std::byte>(work.item));
      sum.add(term);
    }
    sum.store(job.output_of(work.item), job.output.type);
  }
}

template <class Sum>
__global__ void __launch_bounds__(most_row_threads) gather_rows(gather_job job, std::int64_t pieces) {
  sum_pieces<Sum>(job, pieces);
}

/// Whether all other blocks have got here. Their writes, to peers' memory too, then come before this block's
/// later ones. It leaves `*finished_blocks` at 0.
__device__ inline bool is_last_block(std::int32_t* finished_blocks) {
  __shared__ bool last;
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence_system();
    last = atomicAdd(finished_blocks, 1) + 1 == static_cast<std::int32_t>(gridDim.x);
    if (last) *finished_blocks = 0;
    __threadfence_system();
  }
  __syncthreads();
  return last;
}

template <class Body>
__device__ void step_in_any_block(const each_step<Body>& step) {
  for (std::int64_t i = threadIdx.x; i < step.size; i += blockDim.x) step.body(i);
  __syncthreads();
}

/// The last block to finish does the steps. Only that one may wait for peers, so the wait never fills the
/// GPU.
template <class Sum, class... Steps>
__global__ void __launch_bounds__(most_row_threads)
    gather_rows_then(gather_job job, std::int64_t pieces, std::int32_t* finished_blocks, Steps... steps) {
  sum_pieces<Sum>(job, pieces);
  if (is_last_block(finished_blocks)) (step_in_any_block(steps), ...);
}

}  // namespace hmoe::detail::kernels
