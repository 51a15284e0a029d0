/// @file
/// The costs by which an algorithm is chosen.
#pragma once

namespace hmoe {

/// What `algorithm::automatic` assumes of the links. `communicator::calibrate` measures them.
struct link_costs {
  /// What one more message costs a node: a trip through the kernel's TCP stack at each end.
  double network_message_seconds = 10e-6;
  /// A node's rate in one direction: 25 Gbit/s Ethernet.
  double network_bytes_per_second = 3e9;
  /// What one more message inside a node costs it: a few cache misses and MPI's matching.
  double local_message_seconds = 1e-6;
  /// What a node's ranks copy together in small, scattered blocks. With the message costs above, it puts each
  /// change of algorithm where the benchmarks find it.
  double local_bytes_per_second = 4e9;
  /// What each stage of an algorithm costs beyond its messages and bytes. On a GPU that is its launches.
  double stage_seconds = 0;
  /// How many times as much a node's ranks get done together as one of them alone, at least 1. A leader works
  /// alone. It is 1 if they share a core, and their number if nothing in the node limits them.
  double parallel_speedup = 2;

  /// Whether all costs are equal.
  bool operator==(const link_costs&) const = default;
};

}  // namespace hmoe
