// The codes and scales that formats are made of, and the arithmetic that they share.
//
// A format is a struct with these members. A new one also needs a place in all.hpp and in `row_format`.
//   name, code              what the tools call it, and one of the codes below
//   block, scale            how many values share a scale, and its type; `no_scale` if only the row has one
//   scale_row(A)            optional: a `row_scaling` from the row's largest magnitude
//   scale_block(a, row)     a `block_scaling` from the block's
//   decode_scale(stored, r) what a code is multiplied by, given the stored scales of its block and row
//   nan_scale               optional: what a block with a NaN or an infinity stores, with codes of 0.
//                           Without it, NaN is left out of `a`, and the codes must keep it.
#pragma once

#include <cmath>
#include <cstdint>

#include <hmoe/core/element.hpp>

namespace hmoe::detail::formats {

inline constexpr float largest_float = 0x1.fffffep127F;

// Exact even under nvcc's --use_fast_math, and never fused.
HMOE_HOST_DEVICE inline float times(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}
HMOE_HOST_DEVICE inline float over(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fdiv_rn(a, b);
#else
  return a / b;
#endif
}

/// These bits order magnitudes, with infinity above every number and NaN above that.
HMOE_HOST_DEVICE inline std::uint32_t magnitude_bits(float value) {
  return bits_as<std::uint32_t>(value) & float_magnitude_mask;
}
HMOE_HOST_DEVICE inline bool is_finite(float value) { return magnitude_bits(value) < float_infinity_bits; }
HMOE_HOST_DEVICE inline float not_a_number() { return bits_as<float>(+float_magnitude_mask); }

struct e4m3 {
  static constexpr int bits = 8;
  static constexpr int mantissa = 3;
  static constexpr int bias = 7;
  static constexpr float largest = 448;

  HMOE_HOST_DEVICE static std::uint32_t encode(float value) { return float8_e4m3(value).bits; }
  HMOE_HOST_DEVICE static float decode(std::uint32_t code) {
    return static_cast<float>(bits_as<float8_e4m3>(static_cast<std::uint8_t>(code)));
  }
};

/// It has no NaN.
struct e2m1 {
  static constexpr int bits = 4;
  static constexpr int mantissa = 1;
  static constexpr int bias = 1;
  static constexpr float largest = 6;
  static constexpr std::uint32_t sign = 8;

  HMOE_HOST_DEVICE static std::uint32_t encode(float value) {
    return smaller(narrow_magnitude<mantissa, bias>(magnitude_bits(value)), sign - 1) |
           (bits_as<std::uint32_t>(value) > float_magnitude_mask ? +sign : 0);
  }
  HMOE_HOST_DEVICE static float decode(std::uint32_t code) {
    const float magnitude = widen_magnitude<mantissa, bias>(code & (sign - 1));
    return (code & sign) != 0 ? -magnitude : magnitude;
  }
};

/// Its format never passes the range.
struct signed_byte {
  static constexpr int bits = 8;
  static constexpr float largest = 127;

  HMOE_HOST_DEVICE static std::uint32_t encode(float value) {
    return static_cast<std::uint8_t>(static_cast<int>(rintf(value)));
  }
  HMOE_HOST_DEVICE static float decode(std::uint32_t code) { return static_cast<std::int8_t>(code); }
};

struct no_scale {};

struct row_scaling {
  float stored = 0;
  float multiplier = 0;  // these two are the format's own
  float inverse = 0;
};

template <class Scale>
struct block_scaling {
  Scale stored;
  float multiplier;  // from a value to its code
};

/// A format whose scales are E8M0: the byte e stands for 2^(e - 127).
template <class Code, int Block>
struct power_of_two_scaled {
  using code = Code;
  using scale = std::uint8_t;
  static constexpr int block = Block;
  static constexpr scale nan_scale = 255;
  static constexpr bool has_e8m0_scales = true;

  /// The least power of two that lets no code saturate.
  HMOE_HOST_DEVICE static block_scaling<scale> scale_block(float largest, const row_scaling& /*row*/) {
    constexpr std::uint32_t fraction = (1U << float_mantissa_bits) - 1;
    const auto ratio = bits_as<std::uint32_t>(over(largest, Code::largest));
    const std::uint32_t byte = ratio <= least_scale_bits ? 0 : (ratio + fraction) >> float_mantissa_bits;
    return {static_cast<scale>(byte),
            bits_as<float>((2 * float_exponent_bias - byte) << float_mantissa_bits)};
  }
  HMOE_HOST_DEVICE static float decode_scale(scale stored, float /*row*/) {
    if (stored == nan_scale) return not_a_number();
    return bits_as<float>(stored == 0 ? +least_scale_bits : std::uint32_t{stored} << float_mantissa_bits);
  }

 private:
  /// 2^-127, which is subnormal.
  static constexpr std::uint32_t least_scale_bits = 1U << (float_mantissa_bits - 1);
};

}  // namespace hmoe::detail::formats
