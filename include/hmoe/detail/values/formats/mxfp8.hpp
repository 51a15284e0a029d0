// MXFP8: E4M3, with a power of two for each 32 values.
#pragma once

#include <hmoe/detail/values/formats/codes.hpp>

namespace hmoe::detail::formats {

struct mxfp8 : power_of_two_scaled<e4m3, 32> {
  static constexpr const char* name = "mxfp8";
};

}  // namespace hmoe::detail::formats
