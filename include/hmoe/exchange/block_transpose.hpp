/// @file
/// The reorderings of the leader algorithm, as values.
#pragma once

#include <cstdint>

namespace hmoe {

/// Reorders blocks from `[rows][columns][blocks_per_cell]` to `[columns][rows][blocks_per_cell]`.
struct block_transpose {
  std::int64_t rows = 1;             ///< Of the input.
  std::int64_t columns = 1;          ///< Of the input.
  std::int64_t blocks_per_cell = 1;  ///< Consecutive blocks that move together.
};

/// A leader gathers [source rank][destination node][destination rank];
/// its exchange needs [destination node][destination rank][source rank].
constexpr block_transpose before_leader_exchange(int nodes, int ranks_per_node) {
  return {.rows = ranks_per_node, .columns = std::int64_t{nodes} * ranks_per_node, .blocks_per_cell = 1};
}

/// A leader receives [source node][destination rank][source rank];
/// its scatter needs [destination rank][source node][source rank].
constexpr block_transpose after_leader_exchange(int nodes, int ranks_per_node) {
  return {.rows = nodes, .columns = ranks_per_node, .blocks_per_cell = ranks_per_node};
}

}  // namespace hmoe
