// Names that must differ between objects and between processes.
#pragma once

#include <cstdint>
#include <random>

#include <hmoe/detail/values/integer_math.hpp>

namespace hmoe::detail {

inline std::uint64_t random_word() {
  std::random_device source;
  return mix(source(), source());
}

}  // namespace hmoe::detail
