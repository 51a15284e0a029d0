// Combine: a warp sums a piece of the rows at a token's addresses, in float32 and in order.
#pragma once

#include <cstddef>
#include <cstdint>

#include <hmoe/detail/kernels/packs.cuh>

namespace hmoe::detail::kernels {

/// A lane loads up to two packs of each: six 16-byte loads in flight, within 64 registers.
inline constexpr int gathered_rows = 3;

/// `Sum` is a `lane_sum` or a `wide_lane_sum`.
template <class Sum>
__global__ void __launch_bounds__(most_row_threads) gather_rows(gather_job job, std::int64_t pieces) {
  if (is_halted(job.where)) return;
  using operand = typename Sum::operand;
  // Element-wise loads need a register each while in flight.
  constexpr int rows_at_once = Sum::is_aligned ? gathered_rows : 1;
  for (std::int64_t index = warp_index(); index < job.where.items * pieces; index += warp_count()) {
    const piece_of work(index, pieces);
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
    sum.store(job.output, work.item);
  }
}

}  // namespace hmoe::detail::kernels
