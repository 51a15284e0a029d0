// Dispatch: a warp reads a piece of a token once, and writes it to each of the token's addresses.
#pragma once

#include <cstddef>
#include <cstdint>

#include <hmoe/detail/kernels/packs.cuh>
#include <hmoe/detail/values/fp8_row.hpp>

namespace hmoe::detail::kernels {

template <class Word>
__global__ void __launch_bounds__(most_row_threads) scatter_rows(scatter_job job, std::int64_t pieces) {
  if (has_failed(job)) return;
  const int row_words = static_cast<int>(job.source.columns / sizeof(Word));
  const std::int64_t all_pieces = job.where.live_items() * pieces;
  for (std::int64_t index = warp_index(); index < all_pieces; index += warp_count()) {
    const piece_of work(index, pieces);
    const int start = static_cast<int>(work.piece) * lane_words<Word>::warp_words;
    for (int first = 0; first < job.where.per_item; first += warp_size) {
      warp_addresses targets(job.where, job.places, work.item, first);
      if (!targets.any()) continue;
      lane_words<Word> share;
      share.load(reinterpret_cast<const Word*>(job.source_of(work.item)) + start, row_words - start);
      if (work.piece == 0) targets.deliver_weights(job.places);
      while (targets.any())
        share.store(reinterpret_cast<Word*>(targets.take_row() + job.column_offset) + start,
                    row_words - start);
    }
  }
}

/// A lane makes 16 bytes of FP8, so eight lanes share a scale.
inline constexpr int codes_per_lane = widest_load;
inline constexpr int lanes_per_scale = fp8_group / codes_per_lane;
inline constexpr int quantized_piece = warp_size * codes_per_lane;

__device__ inline std::uint32_t two_codes(float low, float high) {
#if __CUDA_ARCH__ >= 890
  std::uint16_t both;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(both) : "f"(high), "f"(low));
  return both;
#else
  return float8_e4m3(low).bits | std::uint32_t{float8_e4m3(high).bits} << 8;
#endif
}

struct quantized_share {
  uint4 codes;
  float scale;
};

template <class T, bool Aligned>
__device__ quantized_share quantize_share(const T* row, int start, int width) {
  using packed = pack<T, Aligned>;
  packed values[codes_per_lane / packed::size];
#pragma unroll
  for (int i = 0; i < codes_per_lane; i += packed::size) values[i / packed::size].load(row, start + i, width);
  const auto value = [&](int i) { return values[i / packed::size][i % packed::size]; };

  float largest = 0;
#pragma unroll
  for (int i = 0; i < codes_per_lane; ++i) largest = fmaxf(largest, fabsf(value(i)));
#pragma unroll
  for (int distance = lanes_per_scale / 2; distance > 0; distance /= 2)
    largest = fmaxf(largest, __shfl_xor_sync(whole_warp, largest, distance));
  const fp8_scaling scaling(largest);
  const auto pair = [&](int i) {
    return two_codes(__fmul_rn(value(i), scaling.multiplier), __fmul_rn(value(i + 1), scaling.multiplier));
  };
  const auto word = [&](int i) { return pair(4 * i) | pair(4 * i + 2) << 16; };
  return {make_uint4(word(0), word(1), word(2), word(3)), scaling.scale};
}

template <class T, bool Aligned>
__global__ void __launch_bounds__(most_row_threads) quantize_rows(quantize_job job, std::int64_t pieces) {
  if (has_failed(job)) return;
  const int width = static_cast<int>(job.source.width);
  for (std::int64_t index = warp_index(); index < job.where.items * pieces; index += warp_count()) {
    const piece_of work(index, pieces);
    const int start = static_cast<int>(work.piece) * quantized_piece + lane_index() * codes_per_lane;
    for (int first = 0; first < job.where.per_item; first += warp_size) {
      warp_addresses targets(job.where, job.places, work.item, first);
      if (!targets.any()) continue;
      const quantized_share share =
          quantize_share<T, Aligned>(job.source.row<const T>(work.item), start, width);
      if (work.piece == 0) targets.deliver_weights(job.places);
      while (targets.any()) {
        std::byte* const row = targets.take_row();
        if (start >= width) continue;
        *reinterpret_cast<uint4*>(row + start) = share.codes;
        if (start % fp8_group == 0)
          reinterpret_cast<float*>(row + fp8_row{width}.scales_offset())[start / fp8_group] = share.scale;
      }
    }
  }
}

}  // namespace hmoe::detail::kernels
