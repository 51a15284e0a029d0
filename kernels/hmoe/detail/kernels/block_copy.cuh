// Reorders blocks of bytes: a warp per piece of a block.
#pragma once

#include <cstddef>
#include <cstdint>

#include <hmoe/detail/core/block_copy.hpp>
#include <hmoe/detail/kernels/pieces.cuh>
#include <hmoe/detail/values/integer_math.hpp>

namespace hmoe::detail::kernels {

/// A null `from` writes zeros.
__device__ inline void copy_piece(std::byte* to, const std::byte* from, int bytes) {
  with_widest_word(reinterpret_cast<std::uintptr_t>(to) | reinterpret_cast<std::uintptr_t>(from) | bytes,
                   [&](auto word) {
                     using Word = decltype(word);
                     const int count = bytes / static_cast<int>(sizeof(Word));
#pragma unroll 1
                     for (int first = 0; first < count; first += lane_words<Word>::warp_words) {
                       lane_words<Word> share;
                       if (from != nullptr)
                         share.load(reinterpret_cast<const Word*>(from) + first, count - first);
                       share.store(reinterpret_cast<Word*>(to) + first, count - first);
                     }
                   });
}

template <class Locate>
__global__ void __launch_bounds__(most_block_threads)
    copy_blocks(std::int64_t count, std::int64_t pieces, Locate locate) {
  for (std::int64_t index = warp_index(); index < count * pieces; index += warp_count()) {
    const std::int64_t item = pieces <= INT32_MAX ? split_index(index, pieces).whole : index / pieces;
    const block_copy block = locate(item);
    const std::int64_t start = (index - item * pieces) * piece_bytes;
    if (start >= block.bytes) continue;
    copy_piece(block.to + start, block.from == nullptr ? nullptr : block.from + start,
               static_cast<int>(smaller<std::int64_t>(piece_bytes, block.bytes - start)));
  }
}

}  // namespace hmoe::detail::kernels
