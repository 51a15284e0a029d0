// Dispatch: a warp reads a piece of a token once, and writes it to each of the token's addresses.
#pragma once

#include <cstddef>
#include <cstdint>

#include <hmoe/detail/kernels/packs.cuh>

namespace hmoe::detail::kernels {

template <class Word>
__global__ void __launch_bounds__(most_row_threads) scatter_rows(scatter_job job, std::int64_t pieces) {
  if (has_failed(job)) return;
  const int row_words = static_cast<int>(job.source.columns / sizeof(Word));
  const std::int64_t all_pieces = job.where.live_items() * pieces;
  for (std::int64_t index = warp_index(); index < all_pieces; index += warp_count()) {
    const piece_of work(index, pieces);
    const int start = static_cast<int>(work.piece) * lane_words<Word>::warp_words;
    for (int first = 0; first < job.where.per_item; first += warp_size) {
      warp_addresses targets(job.where, job.places, work.item, first);
      if (!targets.any()) continue;
      lane_words<Word> share;
      share.load(reinterpret_cast<const Word*>(job.source_of(work.item)) + start, row_words - start);
      if (work.piece == 0) targets.deliver_weights(job.places);
      while (targets.any())
        share.store(reinterpret_cast<Word*>(targets.take_row() + job.column_offset) + start,
                    row_words - start);
    }
  }
}

}  // namespace hmoe::detail::kernels
