// MXFP4: E2M1, with a power of two for each 32 values.
#pragma once

#include <hmoe/detail/values/formats/codes.hpp>

namespace hmoe::detail::formats {

struct mxfp4 : power_of_two_scaled<e2m1, 32> {
  static constexpr const char* name = "mxfp4";
};

}  // namespace hmoe::detail::formats
