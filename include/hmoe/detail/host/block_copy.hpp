// Reorders blocks of bytes on the host.
#pragma once

#include <algorithm>
#include <cstdint>

#include <hmoe/detail/core/block_copy.hpp>
#include <hmoe/detail/host/parallel.hpp>

namespace hmoe::detail {

/// Fewer bytes than this are copied before another thread wakes.
inline constexpr std::int64_t host_copy_grain_bytes = std::int64_t{1} << 17;

/// How many items of this size make a thread's smallest share.
inline std::int64_t grain_for(std::int64_t item_bytes) {
  return ceil_div(host_copy_grain_bytes, std::max<std::int64_t>(item_bytes, 1));
}

template <class Locate>
void copy_blocks(host_backend& backend, std::int64_t count, std::int64_t largest_bytes,
                 const Locate& locate) {
  parallel_runs(backend, count, grain_for(largest_bytes), [&](std::int64_t first, std::int64_t last) {
    for (std::int64_t i = first; i < last; ++i) {
      const block_copy block = locate(i);
      if (block.from != nullptr)
        host_backend::copy(block.to, block.from, block.bytes);
      else
        host_backend::zero(block.to, block.bytes);
    }
  });
}

}  // namespace hmoe::detail
