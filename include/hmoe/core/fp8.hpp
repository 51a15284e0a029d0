/// @file
/// Rows in FP8: E4M3 values, and a float32 scale for each run of 128.
#pragma once

#include <cstdint>

#include <hmoe/core/element.hpp>

namespace hmoe {

/// How many consecutive values share a scale, as in DeepSeek-V3. A row's last run may be shorter.
inline constexpr std::int64_t fp8_group = 128;

/// How many scales a row of this width has.
HMOE_HOST_DEVICE constexpr std::int64_t fp8_scales(std::int64_t width) {
  return detail::ceil_div(width, fp8_group);
}

}  // namespace hmoe
