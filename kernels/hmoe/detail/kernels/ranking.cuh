// Stable ranking among equal keys. A block takes a key for each thread at a time. A key's ordinal is the
// number of equal ones in earlier tiles, in earlier warps of its tile, and in earlier lanes of its warp.
#pragma once

#include <cstdint>

#include <hmoe/detail/core/steps.hpp>
#include <hmoe/detail/kernels/grid.cuh>

namespace hmoe::detail::kernels {

/// The bins that fit in shared memory. More take another pass over the keys.
inline constexpr int bins_at_once = 1024;

struct rank_storage {
  /// A warp has at most 32 equal keys, so its count is a byte, and four of them still sum within one.
  static constexpr int warps_per_word = sizeof(std::uint32_t);
  static constexpr int words = most_block_threads / warp_size / warps_per_word;

  std::uint32_t by_warp[words][bins_at_once];
  std::int32_t totals[bins_at_once];
};

/// One copy, however many kinds of key a kernel ranks.
__device__ inline rank_storage& shared_ranks() {
  __shared__ rank_storage storage;
  return storage;
}

/// The whole block gives its keys' bins, or -1, and gets their ordinals.
__device__ inline std::int32_t rank_tile(int bin) {
  constexpr std::uint32_t each_byte = 0x01010101;
  constexpr int byte_bits = 8;
  constexpr int top_byte = 24;
  rank_storage& ranks = shared_ranks();
  const int warp = static_cast<int>(threadIdx.x) / warp_size;
  const int own_word = warp / rank_storage::warps_per_word;
  const int own_byte = warp % rank_storage::warps_per_word;
  const unsigned equal = __match_any_sync(whole_warp, bin);
  std::int32_t ordinal = __popc(equal & ((1U << lane_index()) - 1));
  const bool leads = bin >= 0 && ordinal == 0;
  auto* const count = reinterpret_cast<std::uint8_t*>(&ranks.by_warp[own_word][larger(bin, 0)]) + own_byte;
  if (leads) *count = static_cast<std::uint8_t>(__popc(equal));
  __syncthreads();
  if (bin >= 0) {
    ordinal += ranks.totals[bin];
#pragma unroll
    for (int word = 0; word < rank_storage::words; ++word) {
      const std::uint32_t earlier = word < own_word    ? ~0U
                                    : word == own_word ? (1U << own_byte * byte_bits) - 1
                                                       : 0;
      ordinal += static_cast<std::int32_t>((ranks.by_warp[word][bin] & earlier) * each_byte >> top_byte);
    }
  }
  __syncthreads();
  if (leads) {
    *count = 0;
    atomicAdd(&ranks.totals[bin], __popc(equal));
  }
  __syncwarp();
  return ordinal;
}

/// Calls `body(first_bin, bins)` for each pass, with the storage cleared.
template <class Body>
__device__ void for_each_pass(std::int32_t all_bins, const Body& body) {
  rank_storage& ranks = shared_ranks();
  for (std::int32_t first = 0; first < all_bins; first += bins_at_once) {
    const int bins = smaller(all_bins - first, +bins_at_once);
    for (int bin = static_cast<int>(threadIdx.x); bin < bins; bin += static_cast<int>(blockDim.x)) {
      ranks.totals[bin] = 0;
#pragma unroll
      for (auto& word : ranks.by_warp) word[bin] = 0;
    }
    __syncthreads();
    body(first, bins);
    __syncthreads();
  }
}

/// One block ranks the keys from `first` to `last` among themselves.
template <class Key>
__device__ void rank_range(const rank_step<Key>& step, std::int64_t first, std::int64_t last,
                           std::int32_t* counts) {
  for_each_pass(step.bins, [&](std::int32_t first_bin, int bins) {
    for (std::int64_t start = first; start < last; start += blockDim.x) {
      const std::int64_t i = start + threadIdx.x;
      const std::int32_t bin = i < last ? step.key(i) - first_bin : -1;
      const bool counts_now = 0 <= bin && bin < bins;
      const std::int32_t ordinal = rank_tile(counts_now ? bin : -1);
      if (counts_now) step.ordinals[i] = ordinal;
    }
    __syncthreads();
    for (int bin = static_cast<int>(threadIdx.x); bin < bins; bin += static_cast<int>(blockDim.x))
      counts[first_bin + bin] = shared_ranks().totals[bin];
  });
}

/// Each block ranks its own `span` keys, into its row of `block_counts`.
template <class Key>
__global__ void __launch_bounds__(most_block_threads)
    rank_within_blocks(const __grid_constant__ limited_step<rank_step<Key>> step, std::int64_t span,
                       std::int32_t* block_counts) {
  const std::int64_t block = blockIdx.x;
  rank_range(step.whole, block * span, smaller((block + 1) * span, step.live_size()),
             block_counts + block * step.whole.bins);
}

/// Each block adds the earlier blocks' counts to its ordinals, and the last gives the totals.
template <class Key>
__global__ void __launch_bounds__(most_block_threads)
    rank_across_blocks(const __grid_constant__ limited_step<rank_step<Key>> step, std::int64_t span,
                       const std::int32_t* block_counts) {
  const std::int64_t block = blockIdx.x;
  const std::int64_t last = smaller((block + 1) * span, step.live_size());
  std::int32_t* const earlier = shared_ranks().totals;
  for_each_pass(step.whole.bins, [&](std::int32_t first_bin, int bins) {
    const auto counted = [&](std::int64_t in_block, int bin) {
      return block_counts[in_block * step.whole.bins + first_bin + bin];
    };
    // As many threads as there are share each bin's blocks.
    const split_index own(threadIdx.x, bins);
    const int sharers = static_cast<int>(blockDim.x) / bins;
    std::int32_t sum = 0;
#pragma unroll 4
    for (std::int64_t other = own.whole; other < block; other += sharers) sum += counted(other, own.rest);
    if (own.whole < sharers) atomicAdd(&earlier[own.rest], sum);
    __syncthreads();
    for (std::int64_t i = block * span + threadIdx.x; i < last; i += blockDim.x) {
      const std::int32_t bin = step.whole.key(i) - first_bin;
      if (0 <= bin && bin < bins) step.whole.ordinals[i] += earlier[bin];
    }
    if (block + 1 == gridDim.x && own.whole == 0)
      step.whole.counts[first_bin + own.rest] = earlier[own.rest] + counted(block, own.rest);
  });
}

static_assert(bins_at_once <= most_block_threads, "rank_across_blocks has a thread for each bin");

}  // namespace hmoe::detail::kernels
