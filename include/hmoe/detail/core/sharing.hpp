// What a window asks of a backend's `sharing`.
#pragma once

#include <cstdint>

#include <hmoe/core/error.hpp>

namespace hmoe::detail {

struct block_terms {
  std::int64_t bytes = 0;
  bool for_other_processes = false;
  /// Whether peers find the block by a name in /dev/shm, which a killed process would leave behind.
  bool named = false;
  std::int64_t node_bytes = 0;  // of all the node's blocks together
  int node_ranks = 1;
  bool outlives_peers = false;  // the job is meant to go on after a neighbour has died
};

/// Thrown where a block could be shared only if it were `named`.
struct name_needed : error {
  using error::error;
};

}  // namespace hmoe::detail
