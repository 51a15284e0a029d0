// What travels along a hop.
//
// A packet holds the items that one rank passes to another. An item is a token, with those of its choices
// that go that way. What comes back for a packet is a result for each item, or with `by_choice` for each
// choice. The carried planner's first packet is a header, the count blocks that go that way, and each item's
// records and row. The counted planner sends the three apart.
#pragma once

#include <cstdint>

#include <hmoe/detail/comm/message_list.hpp>
#include <hmoe/detail/core/rows.hpp>
#include <hmoe/detail/dispatch/plan/verdict.hpp>

namespace hmoe::detail {

/// A cache line.
inline constexpr std::int64_t packet_header_bytes = 64;
/// Of each item in a packet: a sector of a GPU's memory, and a vector of AVX2.
inline constexpr std::int64_t packet_alignment = 32;

struct outward_header {
  message_header message;
  std::int32_t items;
  std::int32_t results;
};

struct return_header {
  message_header message;
  returned_verdict verdict;
  batch_prints prints;
  std::int32_t sender;
};
static_assert(sizeof(return_header) <= packet_header_bytes);

struct alignas(4 * sizeof(std::int32_t)) choice_record {
  std::int32_t owner = address::nowhere;  // a rank, `address::nowhere` or `address::failed`
  std::int32_t slot = 0;                  // among the owner's
  std::int32_t ordinal = 0;  // among its source's rows for that slot, or in an inbox of tokens for that owner
  float weight = 0;

  HMOE_HOST_DEVICE bool has_owner() const { return owner >= 0; }
};

/// An item's k choice records follow it.
struct alignas(choice_record) item_record {
  std::int32_t source;
  std::int32_t held_as;       // its number where it came from
  std::int32_t first_result;  // the row in which it returns
  std::int32_t first_choice;  // that has an owner

  HMOE_HOST_DEVICE choice_record* choices() { return reinterpret_cast<choice_record*>(this + 1); }
};

/// What a source tells each owner: a `problem_kind`, the caller's tag, its rows for each slot, and its
/// tokens. The counted planner adds a few words for each hop, and has the same words in its replies.
struct count_block {
  static constexpr int words_per_hop = 4;
  static constexpr int kind = 0;
  static constexpr int tag = 1;
  static constexpr int first_slot = 2;

  std::int32_t slots;
  std::int32_t hops = 0;

  HMOE_HOST_DEVICE std::int32_t tokens() const { return first_slot + slots; }
  HMOE_HOST_DEVICE std::int32_t of_hop(int hop) const { return tokens() + 1 + hop * words_per_hop; }
  HMOE_HOST_DEVICE std::int32_t words() const { return of_hop(hops); }
  std::int64_t bytes() const { return words() * std::int64_t{sizeof(std::int32_t)}; }
};

/// Where each peer's items, or results, start if they have no gaps. It reads part of a scan. With none, each
/// peer's are numbered from 0.
struct packet_starts {
  const std::int32_t* sums = nullptr;

  HMOE_HOST_DEVICE std::int32_t operator[](std::int64_t peer) const {
    return sums == nullptr ? 0 : sums[peer] - sums[0];
  }
  HMOE_HOST_DEVICE std::int32_t count(std::int64_t peer) const { return sums[peer + 1] - sums[peer]; }
};

/// What one call's packets hold.
struct packet_form {
  bool back = false;
  std::int64_t prefix_bytes = 0;  // a header, and perhaps count blocks
  std::int64_t record_bytes = 0;
  std::int64_t row_bytes = 0;

  HMOE_HOST_DEVICE std::int64_t stride() const {
    return record_bytes == 0 ? row_bytes : record_bytes + round_up(row_bytes, packet_alignment);
  }
};

}  // namespace hmoe::detail
