// int8 with no zero point, and a float32 scale for the row, as in vLLM.
#pragma once

#include <hmoe/detail/values/formats/codes.hpp>

namespace hmoe::detail::formats {

struct int8 {
  static constexpr const char* name = "int8";
  using code = signed_byte;
  using scale = no_scale;
  static constexpr int block = 128;  // only how many are coded at once
  static constexpr scale nan_scale{};

  HMOE_HOST_DEVICE static row_scaling scale_row(float largest) {
    if (!is_finite(largest)) return {not_a_number(), 0};
    return {over(largest, code::largest),
            largest == 0 ? 0 : smaller(over(code::largest, largest), +largest_float)};
  }
  HMOE_HOST_DEVICE static block_scaling<scale> scale_block(float /*largest*/, const row_scaling& row) {
    return {{}, row.multiplier};
  }
  HMOE_HOST_DEVICE static float decode_scale(scale /*stored*/, float row) { return row; }
};

}  // namespace hmoe::detail::formats
