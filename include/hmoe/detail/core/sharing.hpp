// What a kind of memory provides so that ranks of one node can map each other's.
#pragma once

#include <unistd.h>

#include <cstdint>
#include <random>

#include <hmoe/core/error.hpp>
#include <hmoe/detail/values/integer_math.hpp>

namespace hmoe::detail {

struct block_terms {
  std::int64_t bytes = 0;
  bool for_other_processes = false;
  /// Whether peers find the block by a name in /dev/shm, which a killed process would leave behind.
  bool named = false;
  std::int64_t node_bytes = 0;  // of all the node's blocks together
  int node_ranks = 1;
};

/// Thrown where a block could be shared only if it were `named`.
struct name_needed : error {
  using error::error;
};

/// Specialised for each backend, with
///   `handle`: plain bytes that name a block for another process;
///   `block(backend, terms)`: owns memory, with `data()` and `name()`. Once the peers have mapped it,
///     `close_name()` and then `claim()` make it ready for use;
///   `mapping(backend, handle)`: another process's block, with `data()`;
///   `reach(backend, handle)`: makes another thread's block usable from this one;
///   `queue_of(backend)`: equal for threads whose work would wait in one line, or else 0;
///   `patience`, on GPUs: how long an owner waits for its peers to let go of its block.
/// Each throws an error that says why it cannot.
template <class Backend>
struct sharing;

/// Equal for the threads of one process. A process id alone may repeat across containers.
inline std::uint64_t process_identity() {
  static const std::uint64_t token = mix(std::random_device{}(), std::random_device{}());
  return mix(token, getpid());
}

}  // namespace hmoe::detail
