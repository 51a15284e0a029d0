// Launches the steps that only routing needs: a body for each token, and a body for one team.
#pragma once

#include <algorithm>
#include <cstdint>

#include <hmoe/detail/cuda/backend.hpp>
#include <hmoe/detail/kernels/team.cuh>
#include <hmoe/detail/kernels/token.cuh>

namespace hmoe::detail {

/// Enough that atomics on one counter seldom queue, and few enough to add up in one short loop.
inline std::int64_t tally_stripes(const cuda_backend& /*backend*/) { return 32; }

/// Launches the first kernel whose registers hold a row, if there is one.
template <int Slots, int... More, class Body>
bool launch_in_registers(cuda_backend& backend, const token_work& work, const Body& body) {
  using namespace kernels;
  if (work.experts <= Slots * warp_size) {
    backend.launch<&tokens_in_registers<Slots, Body>>(
        {.blocks = ceil_div(work.tokens, token_warps), .threads = token_threads}, work, body);
    return true;
  }
  if constexpr (sizeof...(More) > 0) {
    return launch_in_registers<More...>(backend, work, body);
  } else {
    return false;
  }
}

template <class Body>
void for_each_token(cuda_backend& backend, const token_work& work, const Body& body) {
  using namespace kernels;
  if (work.tokens == 0) return;
  if (work.longest_short_row <= warp_size) {
    // Each size is another kernel to compile, so only the gate that inference waits for has small ones.
    if constexpr (Body::is_latency_critical) {
      if (launch_in_registers<2, 4, 8, 16>(backend, work, body)) return;
    } else {
      if (launch_in_registers<8, 16>(backend, work, body)) return;
    }
  }
  // Rows go to scratch space, and fewer warps run where they are long. This is 32 MiB of each type.
  constexpr std::int64_t arena_budget = std::int64_t{1} << 23;
  const std::int64_t warps = std::clamp<std::int64_t>(arena_budget / work.arena_size(), 1, work.tokens);
  scratch_frame frame(backend.scratch());
  backend.launch<&tokens_in_memory<Body>>({.blocks = ceil_div(warps, token_warps), .threads = token_threads},
                                          work, frame.take_matrix<float>(warps, work.arena_size()),
                                          frame.take_matrix<std::int32_t>(warps, work.arena_size()), body);
}

template <class Body>
void run_as_team(cuda_backend& backend, const Body& body) {
  backend.launch<&kernels::team_in_block<Body>>({.threads = kernels::team_threads}, body);
}

}  // namespace hmoe::detail
