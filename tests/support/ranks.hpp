// The whole library on this build's executor, and the layouts that tests try.
#pragma once

#include <array>
#include <vector>

#if HMOE_TEST_CUDA
#include <hmoe/cuda.cuh>
#else
#include <hmoe/hmoe.hpp>
#endif

#include "support/device.hpp"
#include "support/errors.hpp"

namespace hmoe::test {

inline constexpr std::array every_algorithm{algorithm::flat, algorithm::leader, algorithm::rail,
                                            algorithm::automatic};

/// One rank, one node, a rank per node, even, uneven and interleaved.
inline std::vector<topology> sample_layouts() {
  return {topology::from_sizes({1}),       topology::from_sizes({3}),
          topology::from_sizes({1, 1, 1}), topology::from_sizes({2, 2}),
          topology::from_sizes({3, 2}),    topology::from_labels({0, 1, 0, 2, 1, 0})};
}

/// Calls `body(executor, transport)` on a thread per rank.
template <class Body>
void on_ranks(int ranks, const Body& body) {
  run_thread_ranks(ranks, [&](thread_transport& world) { body(make_executor(world.rank()), world); });
}

}  // namespace hmoe::test
