// DeepEP's and DeepGEMM's FP8: E4M3, with a power of two for each 128 values.
#pragma once

#include <hmoe/detail/values/formats/codes.hpp>

namespace hmoe::detail::formats {

struct fp8_pow2 : power_of_two_scaled<e4m3, 128> {
  static constexpr const char* name = "fp8-pow2";

  HMOE_HOST_DEVICE static block_scaling<scale> scale_block(float largest, const row_scaling& row) {
    constexpr float least_magnitude = 1e-4F;  // theirs
    return power_of_two_scaled::scale_block(larger(least_magnitude, largest), row);
  }
};

}  // namespace hmoe::detail::formats
