// Tries a window out, for a backend whose mappings may lose writes.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include <hmoe/detail/comm/agreement.hpp>
#include <hmoe/detail/comm/node_barrier.hpp>
#include <hmoe/detail/core/steps.hpp>

namespace hmoe::detail {

/// By neighbour.
struct post_probe {
  node_barrier where;

  HMOE_HOST_DEVICE void operator()(std::int64_t neighbour) const { where.post(static_cast<int>(neighbour)); }
};

/// By neighbour: whether its word and flag are here, and this rank's can be read back from its memory.
struct check_probe {
  node_barrier where;
  bool* intact;

  HMOE_HOST_DEVICE void operator()(std::int64_t index) const {
    const int neighbour = static_cast<int>(index);
    intact[index] = where.arrived(neighbour) && where.read_arrival(neighbour) &&
                    where.box(neighbour, where.self, where.entered[neighbour]).tag == where.tag;
  }
};

/// Collective. Enters the barrier, but waits for it with messages, so that nothing spins for a flag that
/// never comes. Gives every rank the error if any write was lost.
template <class Context>
std::optional<error> probe_window(Context& ranks, const node_barrier& where) {
  auto& on = ranks.backend();
  memory_block intact;
  succeed_together(ranks.peers(), [&] {
    intact = memory_block(ranks.host_memory(), where.neighbours, "probing a window");
    run(on, each(where.neighbours, post_probe{where}));
    ranks.wait_for_stream(on);
  });
  succeed_together(ranks.peers(), [&] {
    run(on, each(where.neighbours, check_probe{where, intact.data<bool>()}));
    ranks.wait_for_stream(on);
  });
  // Freeing waits for the GPU, so do it before any rank can go on to a barrier that spins.
  const std::vector<bool> passed(intact.data<bool>(), intact.data<bool>() + where.neighbours);
  intact = {};
  return try_together(ranks.peers(), [&] {
    const auto neighbours = ranks.nodes().ranks_of(ranks.nodes().node_of(ranks.rank()));
    for (int neighbour = 0; neighbour < where.neighbours; ++neighbour) {
      if (!passed[neighbour]) {
        fail(errc::backend, "a test write to or from the GPU of rank ", neighbours[neighbour],
             " was lost, although CUDA reports peer access; check the IOMMU and ACS settings.");
      }
    }
  });
}

}  // namespace hmoe::detail
