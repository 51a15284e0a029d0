// What travels on the direct paths.
//
// A packet holds one rank's tokens for one group of ranks: a header, and then for each token its k records
// and its row. Later calls along the same plan leave the records out. What comes back is a header, and then a
// sum for each of the packet's tokens, or with `by_choice` a row for each of its choices.
#pragma once

#include <cstddef>
#include <cstdint>

#include <hmoe/detail/comm/message_list.hpp>
#include <hmoe/detail/dispatch/choices.hpp>

namespace hmoe::detail {

/// A cache line, in both directions.
inline constexpr std::int64_t packet_header_bytes = 64;
/// Of each token in a packet: a sector of a GPU's memory, and a vector of AVX2.
inline constexpr std::int64_t packet_alignment = 32;

struct packet_header {
  message_header message;
  std::int32_t items;
  std::int32_t back_rows;
  std::int32_t tokens;  // of the source. If there are more than a packet holds, all its packets are empty
  std::int32_t tag;     // the caller's
  std::int32_t refused;
};

/// One choice of a token. A packet has only the choices of its own group.
struct alignas(4 * sizeof(std::int32_t)) packet_record {
  std::int32_t owner = address::nowhere;  // a rank
  std::int32_t slot = 0;                  // among the owner's
  float weight = 0;
  std::int32_t back_row = 0;  // or the number of the choice, if the source is its own owner

  HMOE_HOST_DEVICE bool has_owner() const { return owner >= 0; }
};

/// Where a token's parts lie in a packet.
struct packet_layout {
  std::int64_t record_bytes;
  std::int64_t item_bytes;

  packet_layout(std::int64_t records, std::int64_t row_bytes)
      : record_bytes(round_up(records * std::int64_t{sizeof(packet_record)}, packet_alignment)),
        item_bytes(record_bytes + round_up(row_bytes, packet_alignment)) {}

  HMOE_HOST_DEVICE std::int64_t bytes(std::int64_t items) const {
    return packet_header_bytes + items * item_bytes;
  }
  HMOE_HOST_DEVICE packet_record* records(std::byte* packet, std::int64_t item) const {
    return reinterpret_cast<packet_record*>(packet + bytes(item));
  }
  std::int64_t first_row() const { return packet_header_bytes + record_bytes; }
};

/// The type in which results come back. Any rank's partial sum may need more range than the total.
constexpr element_type direct_result_type(bool by_choice, element_type type) {
  return !by_choice && needs_wide_partial_sums(type) ? element_type::f32 : type;
}

/// What only the experts' rank can know of a step, and so comes back with the rows. Each rank is the lowest
/// that has been heard of.
struct returned_verdict {
  std::int32_t sender = 0;
  std::int32_t tag = 0;      // the caller's, of a shared dispatch
  std::int32_t routing = 0;  // its fingerprint
  std::int32_t refusing_rank = unset;
  std::int32_t overflowing_rank = unset;
  std::int32_t rows_needed = 0;
  std::int32_t rank_with_other_tag = unset;
  std::int32_t rank_with_other_routing = unset;

  HMOE_HOST_DEVICE void merge(const returned_verdict& heard) {
    refusing_rank = smaller(refusing_rank, heard.refusing_rank);
    if (heard.overflowing_rank < overflowing_rank) {
      overflowing_rank = heard.overflowing_rank;
      rows_needed = heard.rows_needed;
    }
    rank_with_other_tag =
        smaller(rank_with_other_tag, heard.tag != tag ? heard.sender : heard.rank_with_other_tag);
    rank_with_other_routing = smaller(
        rank_with_other_routing, heard.routing != routing ? heard.sender : heard.rank_with_other_routing);
  }
};

struct return_header {
  message_header message;
  returned_verdict verdict;
};

static_assert(sizeof(packet_header) <= packet_header_bytes && sizeof(return_header) <= packet_header_bytes);

}  // namespace hmoe::detail
