// NVFP4: E2M1, with an E4M3 scale b for each 16 values, and a float32 divisor g for the row. The order of the
// operations is TransformerEngine's.
#pragma once

#include <hmoe/detail/values/formats/codes.hpp>

namespace hmoe::detail::formats {

struct nvfp4 {
  static constexpr const char* name = "nvfp4";
  using code = e2m1;
  using scale = std::uint8_t;
  static constexpr int block = 16;
  static constexpr scale nan_scale = 0x7f;

  HMOE_HOST_DEVICE static row_scaling scale_row(float largest) {
    constexpr float range = e4m3::largest * code::largest;
    const float g = largest == 0 || !is_finite(largest) ? 1 : smaller(over(range, largest), +largest_float);
    return {g, times(g, 1 / code::largest), over(1, g)};
  }
  HMOE_HOST_DEVICE static block_scaling<scale> scale_block(float largest, const row_scaling& row) {
    // E4M3 without its sign and NaN, since this runs for every 16 values.
    const std::uint32_t b =
        smaller(narrow_magnitude<e4m3::mantissa, e4m3::bias>(magnitude_bits(times(largest, row.multiplier))),
                nan_scale - 1U);
    const float step = times(widen_magnitude<e4m3::mantissa, e4m3::bias>(b), row.inverse);
    return {static_cast<scale>(b), smaller(over(1, step), +largest_float)};
  }
  /// Only padding has a g of 0.
  HMOE_HOST_DEVICE static float decode_scale(scale stored, float g) {
    return g == 0 ? 0 : over(e4m3::decode(stored), g);
  }
};

}  // namespace hmoe::detail::formats
