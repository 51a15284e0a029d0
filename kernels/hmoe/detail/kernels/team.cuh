// One block that works through a whole iterative algorithm, so that the host need not watch it converge.
#pragma once

#include <cstdint>

#include <hmoe/detail/kernels/grid.cuh>
#include <hmoe/detail/values/integer_math.hpp>

namespace hmoe::detail::kernels {

/// A thread per expert of most models. More would only lengthen the barriers.
inline constexpr int team_threads = 128;

/// The team of routing/detail/assignment.hpp.
struct block_team {
  __device__ static int member() { return static_cast<int>(threadIdx.x); }
  __device__ static constexpr int size() { return team_threads; }
  __device__ static void sync() { __syncthreads(); }
  __device__ static std::int32_t claim(std::int32_t* counter) { return atomicAdd(counter, 1); }

  __device__ static std::int64_t min(std::int64_t value) {
    __shared__ std::int64_t of_warp[team_threads / warp_size];
    for (int distance = warp_size / 2; distance > 0; distance /= 2) {
      value = smaller(value, __shfl_xor_sync(whole_warp, value, distance));
    }
    if (lane_index() == 0) of_warp[member() / warp_size] = value;
    sync();
    for (const std::int64_t other : of_warp) value = smaller(value, other);
    sync();
    return value;
  }
};

template <class Body>
__global__ void __launch_bounds__(team_threads) team_in_block(Body body) {
  body(block_team{});
}

}  // namespace hmoe::detail::kernels
