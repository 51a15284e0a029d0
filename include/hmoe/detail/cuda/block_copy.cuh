// Launches the reordering of blocks.
#pragma once

#include <cstdint>

#include <hmoe/detail/cuda/backend.hpp>
#include <hmoe/detail/kernels/block_copy.cuh>

namespace hmoe::detail {

/// For a loop over work for `warps` warps. When the multiprocessors are capped, each gets one block, as large
/// as a block can be.
inline launch_shape shape_for_warps(const cuda_backend& backend, std::int64_t warps) {
  const int threads = backend.capped() ? kernels::most_block_threads : kernels::row_threads;
  return {.blocks = backend.blocks_for(warps, threads / kernels::warp_size), .threads = threads};
}

/// Only blocks that run at once, of at least `threads`. If they fill the GPU, they are as large, and so as
/// few, as can be.
inline launch_shape shape_for_wave(const cuda_backend& backend, std::int64_t warps,
                                   int threads = kernels::wave_threads) {
  const auto blocks_of = [&](int size) { return backend.wave_for(warps, size / kernels::warp_size, size); };
  if (backend.capped() || blocks_of(threads) * threads < warps * kernels::warp_size)
    threads = kernels::most_block_threads;
  return {.blocks = blocks_of(threads), .threads = threads};
}

template <class Locate>
void copy_blocks(cuda_backend& backend, std::int64_t count, std::int64_t largest_bytes,
                 const Locate& locate) {
  const std::int64_t pieces = ceil_div(largest_bytes, kernels::piece_bytes);
  backend.launch<&kernels::copy_blocks<Locate>>(shape_for_warps(backend, count * pieces), count, pieces,
                                                locate);
}

}  // namespace hmoe::detail
