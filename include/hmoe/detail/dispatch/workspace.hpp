// The layout of a dispatcher's scratch memory.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include <hmoe/detail/dispatch/counting.hpp>
#include <hmoe/detail/dispatch/growth.hpp>
#include <hmoe/detail/dispatch/plan_storage.hpp>

namespace hmoe::detail {

/// A rank's scratch memory: nothing in it outlasts a call. With no base it only measures.
struct workspace {
  std::int32_t* expert_counts;
  std::int32_t* share;
  std::int32_t* room;
  std::int32_t* local_slots;
  std::int32_t* ordinals;
  std::int32_t* arrivals;
  std::int32_t* outbound;
  std::int32_t* inbound;
  std::int32_t* totals;
  std::int32_t* starts;
  std::int32_t* peer_counts;
  std::int32_t* peer_starts;
  choice_record* own_records;
  choice_record* sent_records;
  choice_record* received_records;
  std::array<std::byte*, most_stages> sent_rows{};
  std::array<std::byte*, most_stages> received_rows{};
  std::int64_t bytes;

  workspace(std::byte* base, const dispatch_shape& shape) {
    const std::int64_t choices = shape.options.max_tokens * shape.top_k();
    std::int64_t most_sent_records = 0;
    std::int64_t most_received_records = 0;
    array_layout memory(base);
    for (int hop = 0; hop < shape.hops(); ++hop) {
      std::int64_t sent = 0;
      std::int64_t received = 0;
      for (int set = 0; set < shape.sets; ++set) {
        const hop_bounds& bounds = shape.bounds[set][hop];
        sent = std::max(sent, bounds.all_sent);
        received = std::max(received, bounds.all_received);
        most_sent_records =
            std::max(most_sent_records, bounds.all_sent * shape.choices_per_item(set, hop + 1));
        most_received_records =
            std::max(most_received_records, bounds.all_received * shape.choices_per_item(set, hop + 1));
      }
      sent_rows[hop] = memory.take<std::byte>(bounded_product(sent, shape.staged_row_bytes) + 1);
      received_rows[hop] = memory.take<std::byte>(bounded_product(received, shape.staged_row_bytes) + 1);
    }
    const auto words = [&](std::int64_t count) { return memory.take<std::int32_t>(count); };
    const std::int64_t message_words = shape.ranks * std::max(shape.block().words(), shape.most_replicated());
    expert_counts = words(shape.options.experts);
    share = words(shape.all_slots());
    room = words(shape.all_slots());
    local_slots = words(choices);
    ordinals = words(std::max(choices, most_received_records));
    arrivals = words(std::int64_t{shape.block().set_hops} * shape.ranks);
    outbound = words(message_words);
    inbound = words(message_words);
    totals = words(shape.inbox.slots);
    starts = words(shape.inbox.slots + 1);
    peer_counts = words(shape.ranks);
    peer_starts = words(shape.ranks + 1);
    own_records = memory.take<choice_record>(choices);
    sent_records = memory.take<choice_record>(most_sent_records);
    received_records = memory.take<choice_record>(most_received_records);
    bytes = memory.used();
  }
};

}  // namespace hmoe::detail
