// Launches the reordering of blocks.
#pragma once

#include <cstdint>

#include <hmoe/detail/cuda/backend.hpp>
#include <hmoe/detail/kernels/block_copy.cuh>

namespace hmoe::detail {

/// For a loop over work for `warps` warps. When the multiprocessors are capped, each gets one block, as large as a
/// block can be.
inline launch_shape shape_for_warps(const cuda_backend& backend, std::int64_t warps, bool one_wave = false) {
  const int threads = backend.capped() ? kernels::most_block_threads : kernels::row_threads;
  const int per_block = threads / kernels::warp_size;
  return {.blocks = one_wave ? backend.wave_for(warps, per_block, threads) : backend.blocks_for(warps, per_block),
          .threads = threads};
}

template <class Locate>
void copy_blocks(cuda_backend& backend, std::int64_t count, std::int64_t largest_bytes,
                 const Locate& locate) {
  const std::int64_t pieces = ceil_div(largest_bytes, kernels::piece_bytes);
  backend.launch<&kernels::copy_blocks<Locate>>(shape_for_warps(backend, count * pieces), count, pieces,
                                                locate);
}

}  // namespace hmoe::detail
