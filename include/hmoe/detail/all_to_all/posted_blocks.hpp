// The all-to-all of small blocks on one node, through its windows.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include <hmoe/core/topology.hpp>
#include <hmoe/detail/comm/node_barrier.hpp>
#include <hmoe/detail/core/block_copy.hpp>

namespace hmoe::detail {

/// On one node, small blocks skip the transport: each rank posts them into its neighbours' windows, enters a
/// barrier, and collects its own. The two halves of the space alternate, so one barrier is enough.
struct posted_block {
  std::byte* const* peer_buffers;
  const std::uint64_t* barriers_entered;
  const std::int32_t* halted;
  std::int64_t half_bytes;
  std::int64_t bytes;
  int self;
  const std::byte* send;
  std::int64_t send_stride;
  std::byte* receive;
  bool collecting;

  HMOE_HOST_DEVICE block_copy operator()(std::int64_t peer) const {
    if (halted != nullptr && *halted != 0) return {};
    const std::uint64_t number = *barriers_entered + (collecting ? 0 : 1);
    const std::int64_t half = static_cast<std::int64_t>(number % 2) * half_bytes;
    // Slots of whole cache lines keep writers apart.
    const std::int64_t slot = round_up(bytes, cache_line_bytes);
    if (collecting)
      return {receive + peer * bytes,
              peer == self ? send + peer * send_stride : peer_buffers[self] + half + peer * slot, bytes};
    return peer == self
               ? block_copy{}
               : block_copy{peer_buffers[peer] + half + self * slot, send + peer * send_stride, bytes};
  }
};

/// The same copies as a step, by peer and word.
struct posted_word {
  posted_block block;
  std::int64_t words;

  HMOE_HOST_DEVICE void operator()(std::int64_t i) const {
    const block_copy copy = block(i / words);
    if (copy.bytes == 0) return;
    reinterpret_cast<std::int32_t*>(copy.to)[i % words] =
        reinterpret_cast<const std::int32_t*>(copy.from)[i % words];
  }
};

/// The largest block that is posted, if there are windows; 0 for none.
inline std::int64_t posted_block_bytes(const topology& nodes, std::int64_t at_least) {
  // Above this, the second copy costs more than the handshake of MPI's single copy.
  constexpr std::int64_t worthwhile = std::int64_t{32} << 10;
  return nodes.nodes() == 1 ? round_up(std::max(at_least, worthwhile), cache_line_bytes) : 0;
}

}  // namespace hmoe::detail
