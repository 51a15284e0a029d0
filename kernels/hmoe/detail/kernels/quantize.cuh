// A quantising dispatch: a warp codes a piece of a token once, and writes it to each of the token's
// addresses.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include <hmoe/detail/kernels/packs.cuh>

namespace hmoe::detail::kernels {

/// The smallest block of any format, and 16 bytes of the widest codes.
inline constexpr int values_per_lane = 16;
inline constexpr int quantized_piece = warp_size * values_per_lane;
/// Where a row has a scale of its own, every warp first reads all of it, and so should then code more of it.
template <class Format>
inline constexpr int quantized_span = (scales_rows<Format> ? 4 : 1) * quantized_piece;

/// The element type is a run-time value here, so that a format is one kernel.
struct lane_values {
  float values[values_per_lane];

  __device__ lane_values(const any_rows& source, bool aligned, std::int64_t item, int start) {
    if (source.type == element_type::f32)
      aligned ? load<float, true>(source, item, start) : load<float, false>(source, item, start);
    else if (source.type == element_type::f16)
      aligned ? load<float16, true>(source, item, start) : load<float16, false>(source, item, start);
    else
      aligned ? load<bfloat16, true>(source, item, start) : load<bfloat16, false>(source, item, start);
  }

  template <class T, bool Aligned>
  __device__ void load(const any_rows& source, std::int64_t item, int start) {
    using packed = pack<T, Aligned>;
#pragma unroll
    for (int first = 0; first < values_per_lane; first += packed::size) {
      packed some;
      some.load(source.row<const T>(item), start + first, static_cast<int>(source.width));
#pragma unroll
      for (int i = 0; i < packed::size; ++i) values[first + i] = some[i];
    }
  }

  template <class Format>
  __device__ std::uint32_t largest(std::uint32_t so_far) const {
#pragma unroll
    for (const float value : values) so_far = with_magnitude<Format>(so_far, value);
    return so_far;
  }
};

template <int Lanes>
__device__ std::uint32_t largest_of_lanes(std::uint32_t largest) {
#pragma unroll
  for (int distance = Lanes / 2; distance > 0; distance /= 2)
    largest = larger(largest, __shfl_xor_sync(whole_warp, largest, distance));
  return largest;
}

template <class Code>
__device__ std::uint32_t two_codes(float low, float high) {
#if __CUDA_ARCH__ >= 890
  if constexpr (std::is_same_v<Code, formats::e4m3>) {
    std::uint16_t both;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(both) : "f"(high), "f"(low));
    return both;
  } else
#endif
    return Code::encode(low) | Code::encode(high) << Code::bits;
}

template <class Format>
__device__ formats::row_scaling scale_row(const quantize_job& job, bool aligned, std::int64_t item) {
  if constexpr (scales_rows<Format>) {
    if (job.largest_magnitude > 0) return Format::scale_row(job.largest_magnitude);
    std::uint32_t largest = 0;
    for (int start = lane_index() * values_per_lane; start < job.source.width; start += quantized_piece)
      largest = lane_values(job.source, aligned, item, start).largest<Format>(largest);
    return Format::scale_row(bits_as<float>(largest_of_lanes<warp_size>(largest)));
  } else {
    return {};
  }
}

template <class Format>
__device__ void quantize_piece(const quantize_job& job, bool aligned, std::int64_t item, int start,
                               const formats::row_scaling& row_scale, warp_addresses targets) {
  using code = typename Format::code;
  constexpr int per_word = 32 / code::bits;
  const lane_values mine(job.source, aligned, item, start);
  const block_coder<Format> coder(largest_of_lanes<Format::block / values_per_lane>(mine.largest<Format>(0)),
                                  row_scale);
  struct alignas(values_per_lane * code::bits / 8) {
    std::uint32_t words[values_per_lane / per_word];
  } codes{};
#pragma unroll
  for (int i = 0; i < values_per_lane; i += 2) {
    codes.words[i / per_word] |=
        two_codes<code>(coder.scaled(mine.values[i]), coder.scaled(mine.values[i + 1]))
        << (i % per_word * code::bits);
  }
  const coded_layout layout = coded_layout::of<Format>(job.source.width);
  while (targets.any()) {
    std::byte* const row = targets.take_row();
    if (start >= job.source.width) continue;
    reinterpret_cast<decltype(codes)*>(row)[start / values_per_lane] = codes;
    if (block_scale_bytes<Format> > 0 && start % Format::block == 0)
      reinterpret_cast<typename Format::scale*>(row + layout.scales_offset())[start / Format::block] =
          coder.scaling.stored;
    if (scales_rows<Format> && start == 0)
      *reinterpret_cast<float*>(row + layout.row_scales_offset()) = row_scale.stored;
  }
}

template <class Format>
__global__ void __launch_bounds__(most_block_threads)
    quantize_rows(const __grid_constant__ quantize_job job, std::uint32_t spans, bool aligned) {
  if (has_failed(job)) return;
  for (std::int64_t index = warp_index(); index < job.where.items * spans; index += warp_count()) {
    const auto [item, span] = split_index(index, spans);
    const int first_column = span * quantized_span<Format>;
    const int end = smaller(first_column + quantized_span<Format>, static_cast<int>(job.source.width));
    for (int first = 0; first < job.where.per_item; first += warp_size) {
      const warp_addresses targets(job.where, job.places, item, first);
      if (!targets.any()) continue;
      if (span == 0) targets.deliver_weights(job.places);
      const formats::row_scaling row_scale = scale_row<Format>(job, aligned, item);
#pragma unroll 1
      for (int column = first_column; column < end; column += quantized_piece)
        quantize_piece<Format>(job, aligned, item, column + lane_index() * values_per_lane, row_scale,
                               targets);
    }
  }
}

/// As a step, by row and column.
template <class Format>
struct decode_value {
  decode_job job;

  __device__ void operator()(std::int64_t i) const {
    const auto [row, column] = split_index(i, job.output.width);
    using code = typename Format::code;
    const float meaning = code::decode(code_at<code>(job.source.codes.row(row), column));
    const float scale = job.scale<Format>(row, column / Format::block);
    if (job.output.type == element_type::f32)
      job.output.row<float>(row)[column] = decoded_value<float>(meaning, scale);
    else if (job.output.type == element_type::f16)
      job.output.row<float16>(row)[column] = float16(decoded_value<float16>(meaning, scale));
    else
      job.output.row<bfloat16>(row)[column] = bfloat16(decoded_value<bfloat16>(meaning, scale));
  }
};

}  // namespace hmoe::detail::kernels
