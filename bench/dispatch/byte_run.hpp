// One copy of the baseline's regrouping.
#pragma once

#include <cstddef>
#include <cstdint>

namespace hmoe::bench {

struct byte_run {
  std::byte* to;
  const std::byte* from;
  std::int64_t bytes;
};

}  // namespace hmoe::bench
