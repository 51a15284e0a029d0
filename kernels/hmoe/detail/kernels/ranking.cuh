// Stable ranking among equal keys. A block sorts one tile at a time: a key's ordinal is its distance from the
// head of its run, plus the keys of that value in earlier tiles.
#pragma once

#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_scan.cuh>
#include <cub/warp/warp_scan.cuh>

#include <cstdint>

#include <hmoe/detail/core/steps.hpp>
#include <hmoe/detail/kernels/grid.cuh>

namespace hmoe::detail::kernels {

/// With four keys each, a tile holds a whole decoding batch: 128 tokens of 8 choices.
inline constexpr int step_threads = 256;
inline constexpr int keys_per_thread = 4;
inline constexpr int rank_tile = step_threads * keys_per_thread;

struct tile_keys {
  std::uint32_t keys[keys_per_thread];
};

struct larger_of {
  __device__ int operator()(int a, int b) const { return larger(a, b); }
};

/// Ranks one tile, whose keys are `bins` where left out, and adds them to `counts`. Not inlined, so that the
/// sort is compiled once rather than for every kind of key.
__device__ __noinline__ inline void rank_one_tile(tile_keys tile, std::uint32_t bins, std::int32_t* ordinals,
                                                  std::int32_t* counts) {
  using sorter = cub::BlockRadixSort<std::uint32_t, step_threads, keys_per_thread, int>;
  using scanner = cub::BlockScan<int, step_threads>;
  __shared__ union {
    typename sorter::TempStorage sort;
    typename scanner::TempStorage scan;
  } storage;
  __shared__ std::uint32_t sorted[rank_tile];

  const int first = static_cast<int>(threadIdx.x) * keys_per_thread;
  int origins[keys_per_thread];
  for (int i = 0; i < keys_per_thread; ++i) origins[i] = first + i;
  sorter(storage.sort).Sort(tile.keys, origins, 0, larger(1, 32 - __clz(static_cast<int>(bins))));
  for (int i = 0; i < keys_per_thread; ++i) sorted[first + i] = tile.keys[i];
  __syncthreads();

  int heads[keys_per_thread];
  for (int i = 0; i < keys_per_thread; ++i) {
    heads[i] = first + i > 0 && sorted[first + i - 1] != tile.keys[i] ? first + i : 0;
  }
  scanner(storage.scan).InclusiveScan(heads, heads, larger_of{});
  int ranks[keys_per_thread];
  for (int i = 0; i < keys_per_thread; ++i) {
    ranks[i] = tile.keys[i] < bins ? counts[tile.keys[i]] + first + i - heads[i] : 0;
  }
  __syncthreads();

  for (int i = 0; i < keys_per_thread; ++i) {
    if (tile.keys[i] >= bins) continue;
    ordinals[origins[i]] = ranks[i];
    if (first + i + 1 == rank_tile || sorted[first + i + 1] != tile.keys[i])
      counts[tile.keys[i]] = ranks[i] + 1;
  }
  __syncthreads();
}

/// One block ranks the keys from `first` to `last` among themselves.
template <class Key>
__device__ void rank_range(const rank_step<Key>& step, std::int64_t first, std::int64_t last,
                           std::int32_t* counts) {
  for (int bin = static_cast<int>(threadIdx.x); bin < step.bins; bin += step_threads) counts[bin] = 0;
  for (std::int64_t start = first; start < last; start += rank_tile) {
    tile_keys tile;
    for (int i = 0; i < keys_per_thread; ++i) {
      const std::int64_t index = start + std::int64_t{threadIdx.x} * keys_per_thread + i;
      const std::int32_t key = index < last ? step.key(index) : -1;
      tile.keys[i] = key < 0 ? step.bins : key;
    }
    rank_one_tile(tile, step.bins, step.ordinals + start, counts);
  }
}

/// Each block ranks its own `span` keys, into its row of `block_counts`.
template <class Key>
__global__ void __launch_bounds__(step_threads)
    rank_within_blocks(rank_step<Key> step, std::int64_t span, std::int32_t* block_counts) {
  const std::int64_t block = blockIdx.x;
  rank_range(step, block * span, smaller((block + 1) * span, step.size), block_counts + block * step.bins);
}

/// One warp per bin turns the blocks' counts into the blocks' starts, and gives the total. Few blocks run,
/// so registers need not be spared.
template <class Count>
__global__ void __launch_bounds__(step_threads, 1)
    sum_over_blocks(Count* block_counts, std::int64_t blocks, std::int32_t bins, Count* totals) {
  using scanner = cub::WarpScan<Count>;
  __shared__ typename scanner::TempStorage storage[step_threads / warp_size];
  for (std::int64_t bin = warp_index(); bin < bins; bin += warp_count()) {
    Count total = 0;
    for (std::int64_t first = 0; first < blocks; first += warp_size) {
      const std::int64_t block = first + lane_index();
      const Count count = block < blocks ? block_counts[block * bins + bin] : 0;
      Count before = 0;
      Count sum = 0;
      scanner(storage[threadIdx.x / warp_size]).ExclusiveSum(count, before, sum);
      if (block < blocks) block_counts[block * bins + bin] = total + before;
      total += sum;
      __syncwarp();  // CUB asks for it before its storage is used again
    }
    if (lane_index() == 0) totals[bin] = total;
  }
}

/// The body that makes ordinals within a block into ordinals among all keys.
template <class Key>
struct add_block_start {
  rank_step<Key> step;
  std::int64_t span;
  const std::int32_t* block_starts;

  __device__ void operator()(std::int64_t i) const {
    const std::int32_t key = step.key(i);
    if (key >= 0) step.ordinals[i] += block_starts[i / span * step.bins + key];
  }
};

}  // namespace hmoe::detail::kernels
