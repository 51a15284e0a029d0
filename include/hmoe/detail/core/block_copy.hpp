// The primitive that reorders blocks of bytes: `copy_blocks(backend, count, largest_bytes, locate)` does
// the copy `locate(i)` for every i below `count`, in any order.
#pragma once

#include <cstddef>
#include <cstdint>

namespace hmoe::detail {

struct block_copy {
  std::byte* to = nullptr;
  const std::byte* from = nullptr;  // null writes zeros
  std::int64_t bytes = 0;
};

}  // namespace hmoe::detail
