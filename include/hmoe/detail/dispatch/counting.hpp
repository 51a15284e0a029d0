// The two rounds in which ranks agree on every row's place.
//
// In the request, each source tells each rank how many rows it has for that rank's slots, and how many of its
// tokens will arrive there in each hop. In the reply, the rank says where in its inbox the source's rows
// start, how many rows it expects from that peer in each hop, and whether they all fit. A rank sends and
// keeps only words per slot and per rank.
#pragma once

#include <cstdint>

#include <hmoe/detail/dispatch/segments.hpp>
#include <hmoe/detail/dispatch/shape.hpp>

namespace hmoe::detail {

/// A choice on its way to the rank that owns its slot.
struct choice_record {
  std::int32_t owner = address::nowhere;  // a rank, `address::nowhere` or `address::failed`
  std::int32_t row = 0;                   // in the owner's inbox
  float weight = 0;

  HMOE_HOST_DEVICE bool has_owner() const { return owner >= 0; }
};

/// A reply's flag is 0 if the rows fit, the rows needed if they overflow, and this if buffers must grow
/// first.
inline constexpr std::int32_t reply_to_grow = -1;

/// What the steps share.
struct counting {
  plan_input choices;
  slot_map map;
  count_block block;
  int hops;
  bool refused;  // by the host's checks
  segments cut;
  plan_finisher finisher;
  const std::int32_t* halted;
  const std::int32_t* senders;  // [hop][source]
  const std::int32_t* expert_counts;
  const std::int32_t* ordinals;
  std::int32_t* share;        // by slot
  std::int32_t* local_slots;  // by choice
  choice_record* records;
  std::int32_t* arrivals;  // [set-hop][rank]
  std::int32_t* outbound;  // [rank][word]
  std::int32_t* inbound;
  std::int32_t* totals;
  std::int32_t* sent;  // the plan's: [set-hop][peer]
  std::int32_t* received;
  std::int64_t* rows_received;  // null if they have been counted already

  HMOE_HOST_DEVICE std::int32_t& word(std::int32_t* blocks, std::int64_t rank, std::int64_t index) const {
    return blocks[rank * block.words() + index];
  }
  /// After a failure on a GPU, what was received means nothing.
  HMOE_HOST_DEVICE bool failed() const { return halted != nullptr && *halted != 0; }
  HMOE_HOST_DEVICE std::int32_t received_word(std::int64_t rank, std::int64_t index) const {
    return failed() ? 0 : word(inbound, rank, index);
  }
};

/// By expert.
struct share_of_single_slot : counting {
  HMOE_HOST_DEVICE void operator()(std::int64_t expert) const {
    const std::int32_t replica = map.first_replica[expert];
    if (replica + 1 == map.first_replica[expert + 1])
      share[map.replica_slot[replica]] = expert_counts[expert];
    if (expert_counts[expert] != 0) atomic_add(&cut.notes->kept, expert_counts[expert]);
  }
};

/// By rank and replicated expert: the same counts for every rank.
struct offer_demand {
  slot_map map;
  const std::int32_t* expert_counts;
  std::int32_t* outbound;

  HMOE_HOST_DEVICE void operator()(std::int64_t i) const {
    outbound[i] = expert_counts[map.replicated[i % map.replicated_count]];
  }
};

/// By choice.
struct find_owner : counting {
  HMOE_HOST_DEVICE void operator()(std::int64_t i) const {
    const std::int32_t expert = choices.expert(i);
    if (expert == no_expert) {
      records[i] = {choices.is_bad(i) ? +address::failed : +address::nowhere};
      return;
    }
    const slot_position at = find_slot(map, share, expert, ordinals[i]);
    const std::int32_t owner = map.slot_rank[at.slot];
    local_slots[i] = at.slot - map.first_slot[owner];
    records[i] = {owner, at.ordinal, choices.weight(i)};
  }
};

/// By rank and word.
struct write_request : counting {
  HMOE_HOST_DEVICE void operator()(std::int64_t i) const {
    const std::int64_t rank = i / block.words();
    const std::int64_t index = i % block.words();
    if (index == count_block::flag) {
      outbound[i] = refused || cut.notes->first_bad_choice != unset ? 1 : 0;
    } else if (index == count_block::tag) {
      outbound[i] = choices.tag;
    } else if (index < block.departure(0)) {
      const std::int64_t at = (index - count_block::arrival(0)) * map.ranks + rank;
      outbound[i] = arrivals[at];
      received[at] = 0;
    } else if (index < block.slot(0)) {
      outbound[i] = 0;
    } else {
      const std::int64_t slot = map.first_slot[rank] + index - block.slot(0);
      outbound[i] = slot < map.first_slot[rank + 1] && !choices.stale() ? share[slot] : 0;
    }
  }
};

/// By set-hop and receiver. A relay learns from its sources how many rows it will send, in time to reply
/// whether they fit.
struct add_departures {
  count_block block;
  std::int32_t ranks;
  int hops;
  const std::int32_t* relays;  // [hop][receiver]
  const std::int32_t* arrivals;
  std::int32_t* outbound;

  HMOE_HOST_DEVICE void operator()(std::int64_t i) const {
    if (arrivals[i] == 0) return;
    const int set_hop = static_cast<int>(i / ranks);
    const std::int32_t relay = relays[std::int64_t{set_hop % hops} * ranks + i % ranks];
    atomic_add(&outbound[relay * block.words() + block.departure(set_hop)], arrivals[i]);
  }
};

/// By local slot. It leaves each source's start within the slot in the reply.
struct total_slot : counting {
  HMOE_HOST_DEVICE void operator()(std::int64_t slot) const {
    std::int32_t total = 0;
    for (int source = 0; source < map.ranks; ++source) {
      word(outbound, source, block.slot(0) + slot) = total;
      total = saturating_add{}(total, received_word(source, block.slot(0) + slot));
    }
    totals[slot] = total;
  }
};

/// By source.
struct read_request : counting {
  HMOE_HOST_DEVICE void operator()(std::int64_t source) const {
    if (received_word(source, count_block::flag) != 0)
      atomic_min(&cut.notes->refusing_rank, static_cast<std::int32_t>(source));
    if (!failed() && received_word(source, count_block::tag) != choices.tag)
      atomic_min(&cut.notes->rank_with_other_tag, static_cast<std::int32_t>(source));
    for (int set_hop = 0; set_hop < block.set_hops; ++set_hop) {
      const std::int32_t rows = received_word(source, count_block::arrival(set_hop));
      if (rows != 0)
        atomic_add(&received[std::int64_t{set_hop} * map.ranks +
                             senders[std::int64_t{set_hop % hops} * map.ranks + source]],
                   rows);
    }
    for (int set_hop = 0; set_hop < block.departures; ++set_hop) {
      if (const std::int32_t rows = received_word(source, block.departure(set_hop)))
        atomic_add(&cut.notes->sent[set_hop], rows);
      if (const std::int32_t rows = received_word(source, count_block::arrival(set_hop)))
        atomic_add(&cut.notes->received[set_hop], rows);
    }
    if (rows_received == nullptr) return;
    std::int64_t rows = 0;
    for (int slot = 0; slot < cut.slots; ++slot) rows += received_word(source, block.slot(slot));
    rows_received[source] += rows;
  }
};

/// By rank and word.
struct write_reply : counting {
  std::int32_t room_to_send[most_set_hops] = {};
  std::int32_t room_to_receive[most_set_hops] = {};

  write_reply(const counting& all, const row_counts& room) : counting(all) {
    for (int set_hop = 0; set_hop < most_set_hops; ++set_hop) {
      room_to_send[set_hop] = static_cast<std::int32_t>(room.sent[set_hop]);
      room_to_receive[set_hop] = static_cast<std::int32_t>(room.received[set_hop]);
    }
  }

  HMOE_HOST_DEVICE std::int32_t flag() const {
    if (cut.overflows()) return cut.rows_needed();
    bool lacks_room = cut.lacks_room();
    for (int set_hop = 0; set_hop < most_set_hops; ++set_hop)
      lacks_room |= cut.notes->sent[set_hop] > room_to_send[set_hop] ||
                    cut.notes->received[set_hop] > room_to_receive[set_hop];
    return lacks_room ? reply_to_grow : 0;
  }

  HMOE_HOST_DEVICE void operator()(std::int64_t i) const {
    const std::int64_t rank = i / block.words();
    const std::int64_t index = i % block.words();
    const bool tags_differ = cut.notes->rank_with_other_tag != unset;
    if (index == count_block::flag) {
      outbound[i] = flag();
    } else if (index == count_block::tag) {
      outbound[i] = tags_differ ? 1 : 0;
    } else if (index < block.departure(0)) {
      outbound[i] = received[(index - count_block::arrival(0)) * map.ranks + rank];
    } else if (block.slot(0) <= index && index < block.slot(cut.slots)) {
      outbound[i] = saturating_add{}(outbound[i], cut.starts[index - block.slot(0)]);
    }
    if (i <= cut.slots) cut.publish(i);
    if (i == 0 && (tags_differ || choices.stale())) *cut.inbox_failed = 1;
  }
};

/// By owner.
struct read_reply : counting {
  HMOE_HOST_DEVICE void operator()(std::int64_t owner) const {
    if (const std::int32_t flag = received_word(owner, count_block::flag)) {
      atomic_min(flag == reply_to_grow ? &cut.notes->growing_rank : &cut.notes->overflowing_rank,
                 static_cast<std::int32_t>(owner));
    }
    for (int set_hop = 0; set_hop < block.set_hops; ++set_hop)
      sent[std::int64_t{set_hop} * map.ranks + owner] = received_word(owner, count_block::arrival(set_hop));
  }
};

/// By choice, and at least once. An owner that overflows, or has met another tag, takes no rows.
struct place_rows : counting {
  HMOE_HOST_DEVICE void operator()(std::int64_t i) const {
    if (i < choices.size() && records[i].has_owner()) {
      if (received_word(records[i].owner, count_block::flag) != 0 ||
          received_word(records[i].owner, count_block::tag) != 0)
        records[i] = {address::failed};
      else
        records[i].row += received_word(records[i].owner, block.slot(local_slots[i]));
    }
    if (i != 0) return;
    const std::int32_t overflowing = cut.notes->overflowing_rank;
    finisher.close(cut.notes->refusing_rank, overflowing,
                   overflowing == unset ? 0 : received_word(overflowing, count_block::flag),
                   cut.notes->growing_rank != unset);
  }
};

}  // namespace hmoe::detail
