// Where a warp keeps a token's rows. Element i of a row belongs to lane i mod 32, as its slot i / 32.
#pragma once

#include <cstdint>

#include <hmoe/detail/kernels/grid.cuh>
#include <hmoe/detail/routing/token.hpp>

namespace hmoe::detail::kernels {

template <class T, int Slots>
struct register_row {
  using value_type = T;
  T values[Slots];
  std::int32_t size;
};

/// Calls `f(slot, position)` for this lane's slots. In registers that includes those past the row's end,
/// which hold anything, so that the loop has no branch.
template <class T, int Slots, class F>
__device__ __forceinline__ void for_slots(const register_row<T, Slots>& /*row*/, const F& f) {
#pragma unroll
  for (int slot = 0; slot < Slots; ++slot) f(slot, slot * warp_size + lane_index());
}
template <class T, class F>
__device__ __forceinline__ void for_slots(const memory_row<T>& row, const F& f) {
#pragma unroll 1
  for (int position = lane_index(); position < row.size; position += warp_size) f(position, position);
}

template <class Row>
__device__ __forceinline__ auto& cell(Row& row, int slot) {
  if constexpr (requires { row.values; }) {
    return row.values[slot];
  } else {
    return row.data[slot];
  }
}

/// Wide rows of up to `Slots * 32` elements and short ones of up to 32, in registers.
template <int Slots>
struct register_rows {
  /// Shared memory for one wide row, through which lanes read each other's elements.
  std::int32_t* stage;

  template <class T>
  __device__ static register_row<T, Slots> wide_row(std::int32_t size) {
    return {{}, size};
  }
  template <class T>
  __device__ static register_row<T, 1> short_row(std::int32_t size) {
    return {{}, size};
  }
  template <class T, class U, int N>
  __device__ static register_row<T, N> like(const register_row<U, N>& row) {
    return {{}, row.size};
  }

  /// Gives a function from position to element, good until the next call.
  template <class T, int N>
  __device__ auto share(const register_row<T, N>& row) const {
    __syncwarp();
    for_slots(row,
              [&](int slot, int position) { stage[position] = bits_as<std::int32_t>(row.values[slot]); });
    __syncwarp();
    return [from = stage](int position) { return bits_as<T>(from[position]); };
  }
  /// Every lane calls this with the same position and value.
  template <class T, int N>
  __device__ static void set(register_row<T, N>& row, int position, T value) {
    for_slots(row, [&](int slot, int own) { row.values[slot] = own == position ? value : row.values[slot]; });
  }
  template <class T>
  __device__ static T at(const register_row<T, 1>& row, int position) {
    return __shfl_sync(whole_warp, row.values[0], position);
  }
};

/// Rows of any length, in scratch space.
struct memory_rows {
  row_arena arena;

  template <class T>
  __device__ memory_row<T> wide_row(std::int32_t size) {
    return arena.take<T>(size);
  }
  template <class T>
  __device__ memory_row<T> short_row(std::int32_t size) {
    return arena.take<T>(size);
  }
  template <class T, class U>
  __device__ memory_row<T> like(const memory_row<U>& row) {
    return arena.take<T>(row.size);
  }

  template <class T>
  __device__ static auto share(const memory_row<T>& row) {
    __syncwarp();
    return [from = row.data](int position) { return from[position]; };
  }
  template <class T>
  __device__ static void set(memory_row<T>& row, int position, T value) {
    if (position % warp_size == lane_index()) row.data[position] = value;
  }
  template <class T>
  __device__ static T at(const memory_row<T>& row, int position) {
    return share(row)(position);
  }
};

__device__ __forceinline__ std::int32_t warp_max(std::int32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(whole_warp, value);
#else
  for (int distance = warp_size / 2; distance > 0; distance /= 2) {
    value = larger(value, __shfl_xor_sync(whole_warp, value, distance));
  }
  return value;
#endif
}

__device__ __forceinline__ float warp_max(float value) { return value_of(warp_max(key_of(value))); }

/// The sum over each run of `Lanes` lanes.
template <int Lanes>
__device__ __forceinline__ float lanes_sum(float value) {
#pragma unroll
  for (int distance = Lanes / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(whole_warp, value, distance);
  return value;
}

}  // namespace hmoe::detail::kernels
