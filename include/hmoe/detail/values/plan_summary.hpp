// The part of a plan that its users read.
#pragma once

#include <cstdint>
#include <vector>

namespace hmoe::detail {

struct plan_summary {
  std::uint64_t name = 0;  // no other plan's, of any dispatcher
  std::int64_t tokens = 0;
  std::int64_t inbox_rows = 0;
  std::vector<std::int32_t> experts;      // by slot
  const std::int32_t* offsets = nullptr;  // in the executor's memory
  const std::int32_t* counts = nullptr;
  const std::int32_t* live_rows = nullptr;
  bool counts_on_host = false;  // whether the next two hold anything
  const std::int32_t* host_offsets = nullptr;
  const std::int32_t* host_counts = nullptr;
  // Only for an inbox of tokens, and in the executor's memory.
  std::int64_t top_k = 0;
  std::int32_t* token_slots = nullptr;
  float* token_weights = nullptr;
};

}  // namespace hmoe::detail
