// Every format, and what follows from a format's definition for both executors.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include <hmoe/core/row_format.hpp>
#include <hmoe/detail/values/formats/fp8.hpp>
#include <hmoe/detail/values/formats/fp8_pow2.hpp>
#include <hmoe/detail/values/formats/int8.hpp>
#include <hmoe/detail/values/formats/mxfp4.hpp>
#include <hmoe/detail/values/formats/mxfp8.hpp>
#include <hmoe/detail/values/formats/nvfp4.hpp>
#include <hmoe/detail/values/require.hpp>

namespace hmoe::detail {

/// Calls `visitor` with the format's definition. It refuses `none`.
template <class Visitor>
auto with_format(row_format format, const Visitor& visitor) {
  switch (format) {
    case row_format::fp8:
      return visitor(formats::fp8{});
    case row_format::fp8_pow2:
      return visitor(formats::fp8_pow2{});
    case row_format::mxfp8:
      return visitor(formats::mxfp8{});
    case row_format::mxfp4:
      return visitor(formats::mxfp4{});
    case row_format::nvfp4:
      return visitor(formats::nvfp4{});
    case row_format::int8:
      return visitor(formats::int8{});
    case row_format::none:
      break;
  }
  fail(errc::invalid_argument, "the format is none or unknown, but this call needs one that quantises.");
}

template <class Format>
concept scales_rows = requires { Format::scale_row(0); };
template <class Format>
concept marks_nan_in_scale = requires { Format::nan_scale; };
template <class Format>
concept has_e8m0_scales = Format::has_e8m0_scales;
template <class Format>
inline constexpr std::int64_t block_scale_bytes =
    std::is_empty_v<typename Format::scale> ? 0 : sizeof(typename Format::scale);

/// A row as it travels: its codes, its blocks' scales, and its own. Its ends and those of its codes are
/// aligned, so that 16-byte moves work for any width.
struct coded_layout {
  static constexpr std::int64_t alignment = 16;
  std::int64_t code_bytes = 0;
  std::int64_t scale_bytes = 0;
  std::int64_t row_scales = 0;  // floats

  template <class Format>
  HMOE_HOST_DEVICE static constexpr coded_layout of(std::int64_t width) {
    constexpr std::int64_t byte_bits = 8;
    return {ceil_div(width * Format::code::bits, byte_bits),
            ceil_div(width, Format::block) * block_scale_bytes<Format>, scales_rows<Format> ? 1 : 0};
  }
  static coded_layout of(row_format format, std::int64_t width) {
    return with_format(format, [&]<class Format>(Format) { return of<Format>(width); });
  }

  HMOE_HOST_DEVICE constexpr std::int64_t scales_offset() const { return round_up(code_bytes, alignment); }
  HMOE_HOST_DEVICE constexpr std::int64_t row_scales_offset() const {
    return scales_offset() + round_up(scale_bytes, sizeof(float));
  }
  HMOE_HOST_DEVICE constexpr std::int64_t bytes() const {
    return round_up(row_scales_offset() + row_scales * std::int64_t{sizeof(float)}, alignment);
  }
};

/// Folds a value into the bits of a largest magnitude, which starts at 0.
template <class Format>
HMOE_HOST_DEVICE std::uint32_t with_magnitude(std::uint32_t largest, float value) {
  const std::uint32_t bits = formats::magnitude_bits(value);
  return !marks_nan_in_scale<Format> && bits > float_infinity_bits ? largest : larger(largest, bits);
}

/// How one block is coded.
template <class Format>
struct block_coder {
  formats::block_scaling<typename Format::scale> scaling;
  bool zeroed = false;

  HMOE_HOST_DEVICE block_coder(std::uint32_t largest, const formats::row_scaling& row)
      : scaling(Format::scale_block(bits_as<float>(largest), row)) {
    if constexpr (marks_nan_in_scale<Format>) {
      zeroed = largest >= float_infinity_bits;
      if constexpr (block_scale_bytes<Format> > 0)
        scaling.stored = zeroed ? +Format::nan_scale : scaling.stored;
    }
  }

  /// What is rounded to the value's code.
  HMOE_HOST_DEVICE float scaled(float value) const {
    return zeroed ? 0 : formats::times(value, scaling.multiplier);
  }
};

/// What the codes of a block are multiplied by. The scales may have any alignment.
template <class Format>
HMOE_HOST_DEVICE float scale_of_block(const std::byte* scales, const float* row_scale, std::int64_t block) {
  typename Format::scale stored{};
  if constexpr (block_scale_bytes<Format> > 0) memcpy(&stored, scales + block * sizeof stored, sizeof stored);
  return Format::decode_scale(stored, scales_rows<Format> ? *row_scale : 0);
}

template <class T>
inline constexpr float largest_finite = formats::largest_float;
template <>
inline constexpr float largest_finite<float16> = 0x1.ffcp15F;
template <>
inline constexpr float largest_finite<bfloat16> = 0x1.fep127F;

/// A code's value times its scale, to be rounded to `T`. A code may be above the value that it stands for, so
/// the product of two finite numbers stops at the largest `T`.
template <class T>
HMOE_HOST_DEVICE float decoded_value(float code, float scale) {
  constexpr float largest = largest_finite<T>;
  const float product = formats::times(code, scale);
  return formats::is_finite(scale) && fabsf(product) > largest ? copysignf(largest, product) : product;
}

/// Narrow codes fill a byte from its low bits.
template <class Code>
HMOE_HOST_DEVICE std::uint32_t code_at(const std::byte* codes, std::int64_t column) {
  constexpr int per_byte = 8 / Code::bits;
  return (static_cast<std::uint32_t>(codes[column / per_byte]) >> (column % per_byte * Code::bits)) &
         ((1U << Code::bits) - 1);
}

}  // namespace hmoe::detail
