// The layout and the scaling of a row in FP8.
#pragma once

#include <cstdint>

#include <hmoe/core/fp8.hpp>

namespace hmoe::detail {

/// A packed row is its values, then its scales, each padded so that 16-byte moves work for any width.
struct fp8_row {
  static constexpr std::int64_t alignment = 16;
  std::int64_t width;

  HMOE_HOST_DEVICE constexpr std::int64_t scales_offset() const { return round_up(width, alignment); }
  HMOE_HOST_DEVICE constexpr std::int64_t bytes() const {
    return scales_offset() + round_up(fp8_scales(width) * std::int64_t{sizeof(float)}, alignment);
  }
};

/// Maps a run's largest magnitude, NaN aside, to E4M3's largest value. An infinity gives an infinite scale,
/// so that it stays visible.
struct fp8_scaling {
  float multiplier;  // value to code
  float scale;       // code to value

  HMOE_HOST_DEVICE explicit fp8_scaling(float largest_magnitude) {
    constexpr float largest_code = 448;
    constexpr float least_magnitude = 0x1p-100F;  // keeps both quotients normal
    const float magnitude = larger(least_magnitude, largest_magnitude);
#ifdef __CUDA_ARCH__
    multiplier = __fdiv_rn(largest_code, magnitude);  // exact even under --use_fast_math
    scale = __fdiv_rn(magnitude, largest_code);
#else
    multiplier = largest_code / magnitude;
    scale = magnitude / largest_code;
#endif
  }
};

}  // namespace hmoe::detail
