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
  std::int64_t first_grain;
  std::int64_t last_grain;
  bool is_busy;   // the first block always is
  bool is_final;  // of those that are

  /// A share is a whole number of `grains`, each of `grain` pieces, but for the end of all `pieces`.
  __device__ block_share(std::int64_t pieces, std::int64_t grains, std::int32_t grain,
                         const divisor& blocks) {
    const std::int64_t per_block = larger<std::int64_t>(blocks.into(grains + blocks - 1), 1);
    first_grain = smaller(blockIdx.x * per_block, grains);
    last_grain = smaller(first_grain + per_block, grains);
    first = first_grain * grain;
    last = smaller(last_grain * grain, pieces);
    is_busy = blockIdx.x == 0 || first_grain < grains;
    is_final = is_busy && last_grain == grains;
  }
  /// A grain is a piece for each warp.
  __device__ static block_share of_pieces(std::int64_t pieces, const divisor& blocks) {
    return {pieces, (pieces + warps() - 1) >> (__ffs(warps()) - 1), warps(), blocks};
  }

  /// A power of two.
  __device__ static int warps() { return static_cast<int>(blockDim.x) / warp_size; }
  __device__ std::int64_t first_of_warp() const { return first + threadIdx.x / warp_size; }
};

/// Loads the job's small tables into the block's cache, all at once, so that no thread later waits for them
/// in turn.
class early_loads {
 public:
  __device__ void start(const small_tables& tables) {
    constexpr int sector_bytes = 32;
    const int table = static_cast<int>(threadIdx.x) / warp_size;
    if (table < small_tables::most && lane_index() * sector_bytes < tables.bytes[table])
      loaded_ = *reinterpret_cast<const std::uint32_t*>(tables.starts[table] + lane_index() * sector_bytes);
    // So that no warp gets ahead of these loads. It does not wait for their data.
    __syncthreads();
  }
  /// A load whose value went nowhere would be left out.
  __device__ void finish() const {
    __shared__ volatile std::uint32_t sink[most_block_threads];
    sink[threadIdx.x] = loaded_;
  }

 private:
  std::uint32_t loaded_ = 0;
};

/// The first block does the steps, and the others wait for it. Blocks start in order, so the wait cannot keep
/// that one from a multiprocessor. Only busy blocks may come here: the last of those clears the signal.
template <class Chain>
__device__ void open_with(const Chain& steps, block_signals* signals) {
  if constexpr (!std::is_empty_v<Chain>) {
    const cuda::atomic_ref<std::int32_t, cuda::thread_scope_device> opened(signals->opened);
    if (blockIdx.x == 0) {
      steps.run();
      if (threadIdx.x == 0 && gridDim.x > 1) opened.store(1, cuda::memory_order_release);
      return;
    }
    while (threadIdx.x == 0 && opened.load(cuda::memory_order_acquire) == 0) {
    }
    __syncthreads();
  }
}

template <class Chain>
__device__ void do_meanwhile(const block_share& /*share*/, const Chain& /*steps*/) {}

/// The last threads of the last busy block are the likeliest to have no rows to move.
template <class Body, class... Rest>
__device__ void do_meanwhile(const block_share& share, const step_chain<meanwhile<Body>, Rest...>& steps) {
  if (!share.is_final) return;
#pragma unroll 1
  for (std::int64_t i = blockDim.x - 1 - threadIdx.x; i < steps.first.size; i += blockDim.x)
    steps.first.body(i);
}

template <class Chain>
__device__ void do_afterwards(const Chain& steps) {
  steps.run();
}

template <class Body, class... Rest>
__device__ void do_afterwards(const step_chain<meanwhile<Body>, Rest...>& steps) {
  steps.rest.run();
}

/// The last busy block to get here does the steps, after all the others' writes. A release at the system's
/// scope in those steps then covers the writes to peers too. Only that block may wait for peers, and no other
/// is left, so the wait cannot keep any kernel of any stream from a multiprocessor.
template <class Chain>
__device__ void finish_with(const block_share& share, block_signals* signals, const Chain& steps) {
  if constexpr (!std::is_empty_v<Chain>) {
    if (signals == nullptr || !share.is_busy) return;
    // Each block adds one, and the final one takes off their number, so the count comes back to 0 with the
    // last.
    const std::int32_t added = share.is_final ? -static_cast<std::int32_t>(blockIdx.x) : 1;
    bool last = added == 0;
    __syncthreads();
    if (!last && threadIdx.x == 0) {
      const cuda::atomic_ref<std::int32_t, cuda::thread_scope_device> finished(signals->finished);
      last = finished.fetch_add(added, cuda::memory_order_acq_rel) + added == 0;
    }
    if (__syncthreads_or(last) == 0) return;
    do_afterwards(steps);
    if (threadIdx.x == 0) signals->opened = 0;
  }
}

}  // namespace hmoe::detail::kernels
