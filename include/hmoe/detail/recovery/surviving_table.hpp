// The placement of the ranks that are left.
#pragma once

#include <cstdint>
#include <vector>

#include <hmoe/detail/comm/rank_text.hpp>
#include <hmoe/dispatch/placement.hpp>

namespace hmoe::detail {

/// It names the experts that have no replica left, if any.
inline placement surviving_table(std::int32_t experts,
                                 const std::vector<std::vector<std::int32_t>>& of_rank) {
  std::vector<bool> has_replica(experts);
  for (const std::vector<std::int32_t>& held : of_rank) {
    for (const std::int32_t expert : held) has_replica[expert] = true;
  }
  std::vector<int> gone;
  for (std::int32_t expert = 0; expert < experts; ++expert) {
    if (!has_replica[expert]) gone.push_back(expert);
  }
  require(gone.empty(), "the ranks that are left have no replica of ", name_numbered("expert", gone),
          "; load the weights again, and place them with a larger min_replicas.");
  return {experts, of_rank};
}

}  // namespace hmoe::detail
