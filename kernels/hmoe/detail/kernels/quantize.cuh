// Codes and decodes rows. A warp codes a piece of a token once, and writes it to each of the token's
// addresses.
#pragma once

#include <climits>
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
inline constexpr int quantized_span = (scales_rows<Format> ? 2 : 1) * quantized_piece;

/// Calls `visitor` with an empty pack. The element type is a run-time value here, so that a format is one
/// kernel.
template <class Visitor>
__device__ void with_packs(element_type type, bool aligned, const Visitor& visitor) {
  if (type == element_type::f32)
    aligned ? visitor(pack<float, true>{}) : visitor(pack<float, false>{});
  else if (type == element_type::f16)
    aligned ? visitor(pack<float16, true>{}) : visitor(pack<float16, false>{});
  else
    aligned ? visitor(pack<bfloat16, true>{}) : visitor(pack<bfloat16, false>{});
}

template <class Code>
struct alignas(values_per_lane* Code::bits / CHAR_BIT) lane_codes {
  static constexpr int per_word = sizeof(std::uint32_t) * CHAR_BIT / Code::bits;

  std::uint32_t words[values_per_lane / per_word];

  __device__ std::uint32_t operator[](int i) const {
    return (words[i / per_word] >> (i % per_word * Code::bits)) & ((1U << Code::bits) - 1);
  }
  __device__ void add(int i, std::uint32_t codes) {
    words[i / per_word] |= codes << (i % per_word * Code::bits);
  }
};

struct lane_values {
  float values[values_per_lane];

  __device__ lane_values(const any_rows& source, bool aligned, std::int64_t item, int start) {
    with_packs(source.type, aligned, [&]<class T, bool Aligned>(pack<T, Aligned> empty) {
#pragma unroll
      for (int first = 0; first < values_per_lane; first += empty.size) {
        pack<T, Aligned> some;
        some.load(source.row<const T>(item), start + first, static_cast<int>(source.width));
#pragma unroll
        for (int i = 0; i < some.size; ++i) values[first + i] = some[i];
      }
    });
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
    with_packs(job.source.type, aligned, [&]<class T, bool Aligned>(pack<T, Aligned> empty) {
      constexpr int at_once = Aligned ? 2 * loads_in_flight : 1;
      const int width = static_cast<int>(job.source.width);
      for (int start = lane_index() * empty.size; start < width; start += at_once * warp_size * empty.size) {
        pack<T, Aligned> packs[at_once];
#pragma unroll
        for (int p = 0; p < at_once; ++p)
          packs[p].load(job.source.row<const T>(item), start + p * warp_size * empty.size, width);
#pragma unroll
        for (int i = 0; i < at_once * empty.size; ++i)
          largest = with_magnitude<Format>(largest, packs[i / empty.size][i % empty.size]);
      }
    });
    return Format::scale_row(bits_as<float>(largest_of_lanes<warp_size>(largest)));
  } else {
    return {};
  }
}

template <class Format>
__device__ void quantize_piece(const quantize_job& job, bool aligned, std::int64_t item, int start,
                               const formats::row_scaling& row_scale, warp_addresses targets) {
  using code = typename Format::code;
  const lane_values mine(job.source, aligned, item, start);
  const block_coder<Format> coder(largest_of_lanes<Format::block / values_per_lane>(mine.largest<Format>(0)),
                                  row_scale);
  lane_codes<code> codes{};
#pragma unroll
  for (int i = 0; i < values_per_lane; i += 2)
    codes.add(i, two_codes<code>(coder.scaled(mine.values[i]), coder.scaled(mine.values[i + 1])));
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
    quantize_rows(const __grid_constant__ quantize_job job, divisor spans, bool aligned) {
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

/// As a step, by row and run of `values_per_lane` columns.
template <class Format>
struct decode_values {
  using code = typename Format::code;

  decode_job job;
  divisor runs;  // in a row
  bool aligned;

  __device__ void operator()(std::int64_t i) const {
    const auto [row, run] = split_index(i, runs);
    const float scale = job.scale<Format>(row, run * values_per_lane / Format::block);
    const std::byte* const from = job.source.codes.row(row);
    lane_codes<code> codes{};
    if (aligned) {
      codes = reinterpret_cast<const lane_codes<code>*>(from)[run];
    } else {
#pragma unroll
      for (int n = 0; n < values_per_lane; ++n)
        codes.add(
            n, code_at<code>(from, smaller<std::int64_t>(run * values_per_lane + n, job.output.width - 1)));
    }
    with_packs(job.output.type, aligned, [&]<class T, bool Aligned>(pack<T, Aligned> packed) {
#pragma unroll
      for (int first = 0; first < values_per_lane; first += packed.size) {
        float values[packed.size];
#pragma unroll
        for (int n = 0; n < packed.size; ++n)
          values[n] = decoded_value<T>(code::decode(codes[first + n]), scale);
        packed.rounded(values).store(job.output.row<T>(row), run * values_per_lane + first,
                                     static_cast<int>(job.output.width));
      }
    });
  }
};

}  // namespace hmoe::detail::kernels
