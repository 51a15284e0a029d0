/// @file
/// The options of the two ways to make a placement from loads.
#pragma once

#include <cstdint>

#include <hmoe/core/topology.hpp>

namespace hmoe {

/// The options of `balanced_placement` and `rebalanced_placement`.
struct balance_options {
  /// Slots on all ranks together, at least `min_replicas` per expert. 0 means as few as will do, or in a
  /// rebalance those of the current table if it has more.
  std::int64_t slots = 0;
  /// The gate's groups: equal runs of consecutive experts. If they are a multiple of the nodes, each group
  /// stays within one node, so that a token which picks few groups visits few nodes. (Uneven nodes must also
  /// have room for whole groups.)
  std::int64_t groups = 1;
  /// Each expert is on at least this many ranks, and on as many nodes, or on all if there are fewer. Above 1,
  /// groups do not stay within nodes. If small nodes have too few slots for it, the error says how many would
  /// do.
  std::int64_t min_replicas = 1;
  /// For a rebalance: the share by which the busiest rank's load may be higher, so that fewer weights move.
  double tolerance = 0.02;
  /// Whether every step calls `plan`. If not, senders pick the nearest replica, and to keep that even, the
  /// table has more of an expert's replicas in one node. So more rows cross the network.
  bool planned_only = false;
};

/// How near `rebalanced_placement` came to a table made from scratch. Loads are as `rank_loads` gives them.
struct rebalance_report {
  /// If not, no few moves were found that would do. `balanced_placement` then can, but moves most experts.
  bool within_tolerance = true;
  double busiest_load = 0;          ///< Of a rank in the new table.
  double busiest_from_scratch = 0;  ///< The same in the table of `balanced_placement`.
};

/// The inputs of the cost model of `shadowed_placement`. The fields that start at 0 must be set, unless they
/// say what 0 means.
struct shadow_options {
  /// The most shadows on one rank. Each takes one of the dispatcher's `spare_slots`.
  std::int64_t max_shadows = 1;
  /// Elements in a token's row.
  std::int64_t hidden = 0;
  /// One expert's weights, in elements: 3 x hidden x inner width for SwiGLU.
  std::int64_t expert_parameters = 0;
  /// Bytes in an element of a row.
  std::int64_t element_bytes = 2;
  /// Bytes in a parameter or its gradient. 0 means `element_bytes`.
  std::int64_t parameter_bytes = 0;
  /// An expert's forward work on one row. 0 means 2 x `expert_parameters`, as for matrix products.
  double flops_per_row = 0;
  /// A rank's rate on the experts' matrix products.
  double flops_per_second = 0;
  /// The bandwidth of a rank's link.
  double bytes_per_second = 0;
  /// Whether the step has a backward pass, and so sums the shadows' gradients.
  bool training = true;
  /// Optional. With it, a shadow stays in its expert's node if a rank there has room.
  hmoe::topology topology{};
};

}  // namespace hmoe
