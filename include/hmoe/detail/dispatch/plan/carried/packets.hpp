// What the carried planner adds to a hop: its packets' sizes and the sources' count blocks go with the rows.
#pragma once

#include <cstdint>

#include <hmoe/detail/dispatch/move/hop_areas.hpp>
#include <hmoe/detail/dispatch/plan/ordering.hpp>

namespace hmoe::detail {

/// By rank, and then by node: notes if this source has more for it than there is room for.
struct check_room {
  source_room room;
  std::int64_t tokens;
  std::int32_t ranks;  // or 0 to skip them
  const std::int32_t* by_rank;
  const std::int32_t* by_node;
  const std::int32_t* node_size;
  plan_notes* notes;

  HMOE_HOST_DEVICE void operator()(std::int64_t i) const {
    const std::int32_t choices = i < ranks ? by_rank[i] : by_node[i - ranks];
    if (!room.fits(tokens, choices, i < ranks ? 1 : node_size[i - ranks])) atomic_add(&notes->too_large, 1);
  }
};

/// To scan, as in `packet_counts`.
struct count_sent {
  const std::int32_t* items;
  const std::int32_t* results;
  std::int32_t peers;
  const plan_notes* notes;

  HMOE_HOST_DEVICE std::int32_t operator()(std::int64_t i) const {
    const std::int32_t count = i < peers ? items[i] : results[i - peers];
    return notes->too_large != 0 ? 0 : count;
  }
};

/// By downstream peer.
struct write_header {
  row_places headers;
  packet_starts items;
  packet_starts results;
  packet_form form;
  std::uint64_t tag;
  const std::int32_t* halted;

  HMOE_HOST_DEVICE void operator()(std::int64_t peer) const {
    const outward_header header{
        {tag, form.prefix_bytes + items.count(peer) * form.stride()}, items.count(peer), results.count(peer)};
    auto& place = header_of<outward_header>(headers, peer);
    if (!is_set(halted)) place = header;
  }
};

/// To scan, as in `packet_counts`.
struct count_arrived {
  row_places headers;
  std::int32_t senders;
  std::int32_t peers;
  const std::int32_t* halted;

  HMOE_HOST_DEVICE std::int32_t operator()(std::int64_t i) const {
    const std::int64_t peer = i < peers ? i : i - peers;
    if (peer >= senders) return 0;
    const auto& header = header_of<outward_header>(headers, peer);
    const std::int32_t count = i < peers ? header.items : header.results;
    // After a failure on a GPU, what was received means nothing.
    return is_set(halted) ? 0 : count;
  }
};

/// Some of the count blocks in a hop's packets.
struct packet_blocks {
  row_places headers;
  const block_place* places;
  count_block block;

  HMOE_HOST_DEVICE block_words of(std::int64_t index) const { return block_words::in(start(index), block); }
  HMOE_HOST_DEVICE std::int32_t* start(std::int64_t index) const {
    const block_place place = places[index];
    return reinterpret_cast<std::int32_t*>(headers.row({place.packet, 0}) + packet_header_bytes) +
           std::int64_t{place.position} * block.words();
  }
};

/// By block, and then slot. The last column is for the block's other words.
struct pass_block {
  own_blocks own;
  packet_blocks from;
  packet_blocks to;
  bool is_source;
  const std::int32_t* halted;

  HMOE_HOST_DEVICE auto operator()(std::int32_t index) const {
    return [block = is_source ? own.of(index) : from.of(index), place = to.start(index),
            stopped = is_set(halted)](std::int32_t column, bool is_last) {
      if (!stopped) block.write(place, column, is_last);
    };
  }
};

}  // namespace hmoe::detail
