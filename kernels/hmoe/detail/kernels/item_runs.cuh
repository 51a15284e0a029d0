// How a row kernel's blocks share the items, and how the last to finish goes on to further steps.
#pragma once

#include <cstdint>
#include <type_traits>

#include <hmoe/detail/core/rows.hpp>
#include <hmoe/detail/kernels/steps.cuh>

namespace hmoe::detail::kernels {

/// A block's consecutive pieces of the live items. Only as many blocks have any as there is work for.
struct block_share {
  std::int64_t first;
  std::int64_t last;
  std::int32_t busy_blocks;  // at least one

  /// A share is a multiple of `grain` pieces.
  __device__ block_share(std::int64_t pieces, std::uint32_t grain) {
    const std::int64_t grains = larger<std::int64_t>(split_index(pieces + grain - 1, grain).whole, 1);
    const auto per_block = static_cast<std::uint32_t>(split_index(grains + gridDim.x - 1, gridDim.x).whole);
    first = smaller(std::int64_t{blockIdx.x} * per_block * grain, pieces);
    last = smaller(first + std::int64_t{per_block} * grain, pieces);
    busy_blocks = static_cast<std::int32_t>(split_index(grains + per_block - 1, per_block).whole);
  }

  __device__ static int warps() { return static_cast<int>(blockDim.x) / warp_size; }
  __device__ std::int64_t first_of_warp() const { return first + threadIdx.x / warp_size; }
};

/// The last busy block to get here does the steps, after all the others' writes. A release at the system's scope
/// in those steps then covers the writes to peers too. Only that block may wait for peers, and no other is left, so
/// the wait cannot keep any kernel of any stream from a multiprocessor.
template <class Chain>
__device__ void finish_with(const block_share& share, std::int32_t* finished_blocks, const Chain& steps) {
  if constexpr (!std::is_empty_v<Chain>) {
    if (finished_blocks == nullptr || static_cast<std::int32_t>(blockIdx.x) >= share.busy_blocks) return;
    __syncthreads();
    bool last = share.busy_blocks == 1;
    if (!last && threadIdx.x == 0) {
      const cuda::atomic_ref<std::int32_t, cuda::thread_scope_device> finished(*finished_blocks);
      last = finished.fetch_add(1, cuda::memory_order_acq_rel) + 1 == share.busy_blocks;
      if (last) *finished_blocks = 0;
    }
    if (__syncthreads_or(last) != 0) steps.run();
  }
}

}  // namespace hmoe::detail::kernels
