// Tries a GPU window out. Behind an IOMMU or ACS, CUDA can report peer access while the writes are lost.
#pragma once

#include <cstdint>
#include <optional>

#include <hmoe/core/meeting.hpp>
#include <hmoe/core/steps.hpp>
#include <hmoe/exchange/agreement.hpp>

namespace hmoe::detail {

/// By neighbour.
struct post_probe {
  meeting where;

  HMOE_HOST_DEVICE void operator()(std::int64_t neighbour) const { where.post(static_cast<int>(neighbour)); }
};

/// By neighbour: whether its word and flag are here, and this rank's can be read back from its memory.
struct check_probe {
  meeting where;
  bool* intact;

  HMOE_HOST_DEVICE void operator()(std::int64_t index) const {
    const int neighbour = static_cast<int>(index);
    intact[index] = where.arrived(neighbour) && where.greet(neighbour) &&
                    where.box(neighbour, where.self, where.held[neighbour]).tag == where.tag;
  }
};

/// Collective. Holds the meeting, but waits for it with messages, so that nothing spins for a flag that never
/// comes. Gives every rank the error if any write was lost.
template <class Link>
std::optional<error> probe_window(Link& ranks, const meeting& where) {
  auto& on = ranks.backend();
  memory_block intact;
  succeed_together(ranks.peers(), [&] {
    intact = memory_block(ranks.host_memory(), where.neighbours, "probing a window");
    run(on, each(where.neighbours, post_probe{where}));
    ranks.settle(on);
  });
  succeed_together(ranks.peers(), [&] {
    run(on, each(where.neighbours, check_probe{where, intact.data<bool>()}));
    ranks.settle(on);
  });
  // Freeing waits for the GPU, so do it before any rank can go on to a meeting that spins.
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
