// Whether a process's memory grows from round to round.
#pragma once

#include <malloc.h>

#include <algorithm>
#include <span>

#include "support/device.hpp"

namespace hmoe::test {

/// The heap's, or in a build for CUDA that of this thread's GPU.
inline std::int64_t memory_in_use() {
#if HMOE_TEST_CUDA
  std::size_t free = 0, total = 0;
  detail::check_cuda(cudaMemGetInfo(&free, &total), "to measure the memory");
  return static_cast<std::int64_t>(total - free);
#else
  const struct mallinfo2 heap = mallinfo2();
  return static_cast<std::int64_t>(heap.uordblks + heap.hblkhd);
#endif
}

/// Compares the least of the first rounds with the least of the last, since a release may be a round late.
inline void expect_no_growth(std::span<const std::int64_t> by_round) {
  constexpr std::size_t compared = 3;
  constexpr std::int64_t allocators_caches = 64 << 10;  // a dispatcher has several megabytes
  const std::int64_t growth =
      std::ranges::min(by_round.last(compared)) - std::ranges::min(by_round.first(compared));
  testing::Test::RecordProperty("growth_bytes", static_cast<int>(growth));
  EXPECT_LT(growth, allocators_caches);
}

}  // namespace hmoe::test
