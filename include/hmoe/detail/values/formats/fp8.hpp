// DeepSeek-V3's FP8: E4M3, with a float32 scale for each 128 values.
#pragma once

#include <hmoe/detail/values/formats/codes.hpp>

namespace hmoe::detail::formats {

struct fp8 {
  static constexpr const char* name = "fp8";
  using code = e4m3;
  using scale = float;
  static constexpr int block = 128;

  /// An infinity gives an infinite scale, so that it stays visible.
  HMOE_HOST_DEVICE static block_scaling<scale> scale_block(float largest, const row_scaling& /*row*/) {
    constexpr float least_magnitude = 0x1p-100F;  // keeps both quotients normal
    const float magnitude = larger(least_magnitude, largest);
    return {over(magnitude, code::largest), over(code::largest, magnitude)};
  }
  HMOE_HOST_DEVICE static float decode_scale(scale stored, float /*row*/) { return stored; }
};

}  // namespace hmoe::detail::formats
