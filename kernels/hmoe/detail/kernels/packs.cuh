// Sixteen bytes of a row in registers, and the warp's view of an item's addresses.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include <hmoe/detail/core/rows.hpp>
#include <hmoe/detail/kernels/pieces.cuh>

namespace hmoe::detail::kernels {

#if __CUDA_ARCH__ >= 800
inline constexpr bool rounds_bfloat16_pairs = true;
#else
inline constexpr bool rounds_bfloat16_pairs = false;
#endif

/// `Aligned` rows are whole packs at multiples of 16 bytes. Others move an element at a time, but the
/// arithmetic, and so the result, is the same.
template <class T, bool Aligned>
struct alignas(widest_load) pack {
  static constexpr int size = widest_load / sizeof(T);
  std::uint32_t words[widest_load / sizeof(std::uint32_t)] = {};

  /// Elements at or past `width` read as 0.
  __device__ void load(const T* row, int first, int width) {
    if constexpr (Aligned) {
      if (first >= width) return;
      // Copying straight from the row would lose its alignment, and load a byte at a time.
      const uint4 loaded = *reinterpret_cast<const uint4*>(row + first);
      *this = {{loaded.x, loaded.y, loaded.z, loaded.w}};
    } else {
#pragma unroll
      for (int i = 0; i < size; ++i) {
        if (first + i < width) put(i, row[first + i]);
      }
    }
  }

  __device__ void store(T* row, int first, int width) const {
    if constexpr (Aligned) {
      if (first < width)
        *reinterpret_cast<uint4*>(row + first) = make_uint4(words[0], words[1], words[2], words[3]);
    } else {
#pragma unroll
      for (int i = 0; i < size; ++i) {
        if (first + i < width) row[first + i] = element(i);
      }
    }
  }

  __device__ float operator[](int i) const {
    // A bfloat16 is the upper half of a float, which one instruction can make of either half of a word.
    constexpr std::uint32_t upper_half = 0xffff0000;
    if constexpr (std::is_same_v<T, bfloat16>)
      return __uint_as_float(i % 2 == 0 ? words[i / 2] << 16 : words[i / 2] & upper_half);
    else
      return static_cast<float>(element(i));
  }

  __device__ static pack rounded(const float (&values)[size]) {
    pack made;
    if constexpr (rounds_bfloat16_pairs && std::is_same_v<T, bfloat16>) {
#pragma unroll
      for (int i = 0; i < size; i += 2)
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(made.words[i / 2]) : "f"(values[i + 1]), "f"(values[i]));
    } else {
#pragma unroll
      for (int i = 0; i < size; ++i) made.put(i, T(values[i]));
    }
    return made;
  }

 private:
  __device__ T element(int i) const {
    if constexpr (sizeof(T) == sizeof(float))
      return bits_as<T>(words[i]);
    else
      return bits_as<T>(static_cast<std::uint16_t>(words[i / 2] >> (i % 2 * 16)));
  }
  /// Into a place that is still 0.
  __device__ void put(int i, T value) {
    if constexpr (sizeof(T) == sizeof(float))
      words[i] = bits_as<std::uint32_t>(value);
    else
      words[i / 2] |= std::uint32_t{value.bits} << (i % 2 * 16);
  }
};

/// Each lane resolves one of an item's addresses; the warp then visits the live ones in order.
class warp_addresses {
 public:
  __device__ warp_addresses(const item_addresses& where, const row_places& places, std::int64_t item,
                            int first) {
    if (first + lane_index() < where.per_item) {
      mine_ = where.all == nullptr ? address{0, static_cast<std::int32_t>(item)}
                                   : where.of(item)[first + lane_index()];
    }
    if (mine_.has_row()) row_ = places.row(mine_);
    left_ = __ballot_sync(whole_warp, mine_.has_row());
  }

  __device__ bool any() const { return left_ != 0; }
  __device__ bool any_failed() const {
    return __ballot_sync(whole_warp, mine_.target == address::failed) != 0;
  }
  __device__ std::int32_t next_target() const { return __shfl_sync(whole_warp, mine_.target, next_lane()); }
  __device__ float next_weight() const { return __shfl_sync(whole_warp, mine_.weight, next_lane()); }
  __device__ std::byte* take_row() {
    const auto row = __shfl_sync(whole_warp, reinterpret_cast<unsigned long long>(row_), next_lane());
    left_ &= left_ - 1;
    auto* const pointer = reinterpret_cast<std::byte*>(row);
    __builtin_assume(__isGlobal(pointer));
    return pointer;
  }
  __device__ void deliver_weights(const row_places& places) const {
    if (mine_.has_row() && places.in_inboxes()) *places.value(mine_) = mine_.weight;
  }

 private:
  __device__ int next_lane() const { return __ffs(static_cast<int>(left_)) - 1; }

  address mine_;
  std::byte* row_ = nullptr;
  unsigned left_ = 0;
};

/// Whether a job must not run. If so, it has written its share of the NaN.
template <class Job>
__device__ bool has_failed(const Job& job) {
  return job.failure.fill_if(job.where.halted, thread_index(), thread_count());
}

}  // namespace hmoe::detail::kernels
