// Combine: a warp sums a piece of the rows at a token's addresses, in float32 and in order.
#pragma once

#include <cstddef>
#include <cstdint>

#include <hmoe/detail/kernels/item_runs.cuh>
#include <hmoe/detail/kernels/packs.cuh>

namespace hmoe::detail::kernels {

/// A lane loads up to two packs of each: six 16-byte loads in flight, within 64 registers.
inline constexpr int gathered_rows = 3;

/// `Sum` is a `lane_sum` or a `wide_lane_sum`.
template <class Sum>
__device__ __forceinline__ void sum_pieces(const gather_job& job, const block_share& share,
                                           const divisor& pieces) {
  if (has_failed(job)) return;
  using operand = typename Sum::operand;
  // Element-wise loads need a register each while in flight.
  constexpr int rows_at_once = Sum::is_aligned ? gathered_rows : 1;
  for (std::int64_t index = share.first_of_warp(); index < share.last; index += block_share::warps()) {
    const auto [item, piece] = split_index(index, pieces);
    // An item that is left out has no terms either, so there is no need to wait for this.
    const address to = job.output.at(item);
    load_now(to.target);
    load_now(to.row);
    Sum sum(piece, static_cast<int>(job.width));
    for (int first = 0; first < job.where.per_item; first += warp_size) {
      warp_addresses sources(job.where, job.places, item, first);
      if (sources.any_failed()) sum.fail();
      while (sources.any()) {
        operand terms[rows_at_once];
        int loaded = 0;
#pragma unroll
        for (int i = 0; i < rows_at_once; ++i) {
          if (!sources.any()) continue;
          if (job.weighted) terms[i].weight = sources.next_weight();
          if constexpr (Sum::has_wide_terms) terms[i].wide = sources.next_target() >= job.first_wide;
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
      sum.load(term, job.addend.row<std::byte>(item));
      sum.add(term);
    }
    if (!to.has_row()) continue;
    std::byte* const output = job.output.places.row(to);
    __builtin_assume(__isGlobal(output));
    sum.store(output, job.wide_output);
  }
}

template <class Sum, class Chain>
__global__ void __launch_bounds__(most_block_threads)
    gather_rows(const __grid_constant__ gather_job job, divisor pieces, divisor blocks,
                const __grid_constant__ Chain steps) {
  early_loads tables;
  tables.start(job.tables);
  const block_share share = block_share::of_pieces(job.where.live_items() * pieces, blocks);
  do_meanwhile(share, steps);
  sum_pieces<Sum>(job, share, pieces);
  tables.finish();
  finish_with(share, job.signals, steps);
}

}  // namespace hmoe::detail::kernels
