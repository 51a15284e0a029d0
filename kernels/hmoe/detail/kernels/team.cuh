// One block that works through a whole iterative algorithm, so that the host need not watch it converge.
#pragma once

#include <cub/block/block_reduce.cuh>

#include <cstdint>

#include <hmoe/detail/values/integer_math.hpp>

namespace hmoe::detail::kernels {

/// A thread per expert of most models. More would only lengthen the barriers.
inline constexpr int team_threads = 128;

struct smaller_of {
  __device__ std::int64_t operator()(std::int64_t a, std::int64_t b) const { return smaller(a, b); }
};

/// The team of detail/routing/even_out.hpp.
struct block_team {
  __device__ static int member() { return static_cast<int>(threadIdx.x); }
  __device__ static constexpr int size() { return team_threads; }
  __device__ static void sync() { __syncthreads(); }
  __device__ static std::int32_t claim(std::int32_t* counter) { return atomicAdd(counter, 1); }

  __device__ static std::int64_t min(std::int64_t value) {
    using reducer = cub::BlockReduce<std::int64_t, team_threads>;
    __shared__ typename reducer::TempStorage storage;
    __shared__ std::int64_t least;
    // Only member 0 gets the result. It cannot get the next until every member has read this one.
    value = reducer(storage).Reduce(value, smaller_of{});
    if (member() == 0) least = value;
    sync();
    return least;
  }
};

template <class Body>
__global__ void __launch_bounds__(team_threads) team_in_block(Body body) {
  body(block_team{});
}

}  // namespace hmoe::detail::kernels
