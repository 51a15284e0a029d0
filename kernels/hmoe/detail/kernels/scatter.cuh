// Dispatch: a warp reads a piece of a token once, and writes it to each of the token's addresses.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include <hmoe/detail/kernels/item_runs.cuh>
#include <hmoe/detail/kernels/packs.cuh>

namespace hmoe::detail::kernels {

template <class Word>
__device__ __forceinline__ void scatter_pieces(const scatter_job& job, const block_share& share,
                                               const divisor& pieces) {
  if (has_failed(job)) return;
  const int row_words = static_cast<int>(job.bytes / sizeof(Word));
  for (std::int64_t index = share.first_of_warp(); index < share.last; index += block_share::warps()) {
    const auto [item, piece] = split_index(index, pieces);
    const int start = piece * lane_words<Word>::warp_words;
    const address from = job.source.at(item);
    for (int first = 0; first < job.where.per_item; first += warp_size) {
      warp_addresses targets(job.where, job.places, item, first);
      if (!targets.any()) continue;
      const std::byte* const source = job.source.places.row(from);
      __builtin_assume(__isGlobal(source));
      lane_words<Word> words;
      words.load(reinterpret_cast<const Word*>(source) + start, row_words - start);
      if (piece == 0) targets.deliver_weights(job.places);
      while (targets.any())
        words.store(reinterpret_cast<Word*>(targets.take_row()) + start, row_words - start);
    }
  }
}

/// A block that has to write the addresses first takes whole items, so that it reads only its own.
template <class Word, class Opening, class Prepare, class Chain>
__global__ void __launch_bounds__(most_block_threads)
    scatter_rows(const __grid_constant__ scatter_job job, divisor pieces, divisor blocks,
                 const __grid_constant__ Opening opening, bool opens, const __grid_constant__ Prepare prepare,
                 const __grid_constant__ Chain steps) {
  constexpr bool prepares = !std::is_same_v<Prepare, addresses_ready>;
  early_loads tables;
  if (!opens) tables.start(job.tables);
  const std::int64_t items = job.where.live_items();
  const block_share share = prepares ? block_share(items * pieces, items, pieces, blocks)
                                     : block_share::of_pieces(items * pieces, blocks);
  if (opens && share.is_busy) {
    open_with(opening, job.signals);
    tables.start(job.tables);
  }
  do_meanwhile(share, steps);
  if constexpr (prepares) {
#pragma unroll 1
    for (std::int64_t i = share.first_grain * job.where.per_item + threadIdx.x;
         i < share.last_grain * job.where.per_item; i += blockDim.x)
      prepare(i);
    __syncthreads();
  }
  scatter_pieces<Word>(job, share, pieces);
  tables.finish();
  finish_with(share, job.signals, steps);
}

}  // namespace hmoe::detail::kernels
