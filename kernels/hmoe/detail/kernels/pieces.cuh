// How a warp moves bytes: a piece at a time, each lane with several wide loads in flight.
#pragma once

#include <cstdint>

#include <hmoe/core/config.hpp>
#include <hmoe/detail/kernels/grid.cuh>

namespace hmoe::detail::kernels {

inline constexpr int row_threads = 256;
/// For a grid of one wave: fewer blocks have to count themselves off, and the last has more threads for its
/// steps.
inline constexpr int wave_threads = 512;
/// Enough bytes in flight, at full occupancy, to cover the latency of HBM.
inline constexpr int loads_in_flight = 4;
inline constexpr int widest_load = sizeof(uint4);
/// What a warp moves in one go. Cutting rows into pieces spreads even a few rows over the whole GPU.
inline constexpr int piece_bytes = warp_size * loads_in_flight * widest_load;

/// Calls `visitor` with the widest word that divides `addresses`, which is every address and size or-ed
/// together.
template <class Visitor>
__device__ void with_widest_word(std::uintptr_t addresses, const Visitor& visitor) {
  if (addresses % sizeof(uint4) == 0)
    visitor(uint4{});
  else if (addresses % sizeof(std::uint32_t) == 0)
    visitor(std::uint32_t{});
  else if (addresses % sizeof(std::uint16_t) == 0)
    visitor(std::uint16_t{});
  else
    visitor(std::uint8_t{});
}

/// A lane's share of up to `warp_size * loads_in_flight` words. Plain loads, because a peer may have written
/// them.
template <class Word>
struct lane_words {
  static constexpr int warp_words = warp_size * loads_in_flight;
  Word words[loads_in_flight] = {};

  __device__ void load(const Word* from, int count) {
#pragma unroll
    for (int i = 0; i < loads_in_flight; ++i) {
      if (i * warp_size + lane_index() < count) words[i] = from[i * warp_size + lane_index()];
    }
  }
  __device__ void store(Word* to, int count) const {
#pragma unroll
    for (int i = 0; i < loads_in_flight; ++i) {
      if (i * warp_size + lane_index() < count) to[i * warp_size + lane_index()] = words[i];
    }
  }
};

}  // namespace hmoe::detail::kernels
