// The memory of a plan that was made on a direct path, and the scratch space that makes it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <memory_resource>
#include <utility>
#include <vector>

#include <hmoe/detail/dispatch/direct/routes.hpp>
#include <hmoe/detail/dispatch/plan_storage.hpp>

namespace hmoe::detail {

/// The most that one direct plan has. An item is a token in a packet that this rank reads.
struct direct_sizes {
  std::int64_t ranks;
  std::int64_t slots;
  std::int64_t k;
  std::int64_t tokens;
  std::int64_t items;
  bool by_choice;
  bool sums_for_messages;

  direct_sizes(const dispatch_shape& shape, const direct_routes& routes)
      : ranks(shape.ranks),
        slots(shape.inbox.slots),
        k(shape.top_k()),
        tokens(routes.room),
        items(routes.room * std::ssize(routes.sources)),
        by_choice(shape.options.summation == summation::by_choice),
        sums_for_messages(routes.sums_for_messages) {}

  std::int64_t results_per_item() const { return by_choice ? k : 1; }
};

struct direct_totals {
  plan_verdict verdict;
  returned_verdict own_verdict;
  std::int32_t inbox_failed;
  std::int32_t live_rows;  // of the inbox, padding included
  std::int32_t live_items;
  std::int32_t live_results;  // items, or with `by_choice` their choices
  std::int32_t most_tokens;   // of any source
};

/// The start of a plan's memory: all that the host needs, so that one copy reads it back.
struct direct_head {
  direct_totals* totals = nullptr;
  std::int32_t* offsets = nullptr;
  std::int32_t* counts = nullptr;
  std::int32_t* items = nullptr;  // by packet, as `packet_message` numbers them
  std::int32_t* back_rows = nullptr;

  direct_head() = default;
  direct_head(array_layout& memory, const direct_sizes& most)
      : totals(memory.take<direct_totals>(1)),
        offsets(memory.take<std::int32_t>(most.slots + 1)),
        counts(memory.take<std::int32_t>(most.slots)),
        items(memory.take<std::int32_t>(2 * most.ranks)),
        back_rows(memory.take<std::int32_t>(2 * most.ranks)) {}
};

/// With no base it only measures.
struct direct_tables {
  direct_head head;
  std::int64_t head_bytes;
  // [token][choice]
  address* to_packets;
  address* final_terms;
  // By item: its place in its packet.
  address* in_packet;
  // [item][choice]
  address* in_inbox;
  address* message_terms;  // null if this rank answers no messages
  // [item][result]: where a sum of `in_inbox`, or of `message_terms`, goes.
  address* for_neighbour;
  address* for_message;
  // [row][choice], for `dispatch_tokens`.
  std::int32_t* slots;
  float* weights;
  std::int64_t bytes;

  direct_tables(std::byte* base, const direct_sizes& most) {
    array_layout memory(base);
    head = {memory, most};
    head_bytes = memory.used();
    const auto addresses = [&](std::int64_t count) { return memory.take<address>(count); };
    to_packets = addresses(most.tokens * most.k);
    final_terms = addresses(most.tokens * most.k);
    in_packet = addresses(most.items);
    in_inbox = addresses(most.items * most.k);
    message_terms = most.sums_for_messages ? addresses(most.items * most.k) : nullptr;
    for_neighbour = addresses(most.items * most.results_per_item());
    for_message = most.sums_for_messages ? addresses(most.items * most.results_per_item()) : nullptr;
    slots = memory.take<std::int32_t>(most.items * most.k);
    weights = memory.take<float>(most.items * most.k);
    bytes = memory.used();
  }
};

struct direct_plan : plan_base {
  direct_plan(const void* made_in, const direct_sizes& most, bool host_can_read,
              std::pmr::memory_resource* resource, std::array<std::shared_ptr<void>, 2> resources)
      : buffers(made_in),
        keep_resources(std::move(resources)),
        block(resource, direct_tables(nullptr, most).bytes,
              "a direct plan, whose size the tokens and top_k set"),
        tables(block.data(), most),
        host_copy(host_can_read ? 0 : tables.head_bytes) {
    array_layout memory(host_can_read ? block.data() : host_copy.data());
    host = {memory, most};
    experts.reserve(most.slots);
    offsets = tables.head.offsets;
    counts = tables.head.counts;
    host_offsets = host.offsets;
    host_counts = host.counts;
    live_rows = &tables.head.totals->live_rows;
  }

  const void* buffers;  // the `direct_buffers` whose regions its addresses name
  std::array<std::shared_ptr<void>, 2> keep_resources;
  memory_block block;
  direct_tables tables;
  std::vector<std::byte> host_copy;
  direct_head host;
  std::int64_t items = 0;  // the most, unless the counts are on the host
};

/// What lasts from one direct call to the next, in the executor's memory, and starts as zeros.
struct direct_state {
  std::int32_t finished_blocks;
  std::int32_t own_choices;  // that have arrived
  std::int32_t ranks_differ;
  returned_verdict verdict;  // of the call that is bringing rows back
  plan_verdict conclusion;
};

/// With no base it only measures.
struct direct_scratch {
  direct_state* state;
  address* each_token;  // a token's place in a packet that holds them all; constant
  // By choice of this rank's.
  packet_record* records;
  std::int32_t* item_numbers;
  std::int32_t* back_rows;
  // By source, and once more.
  std::int32_t* first_item;
  // By item, and once more.
  std::int32_t* source_of;
  std::int32_t* first_choice;
  std::int32_t* token_row;
  // [item][choice]: a copy, since a GPU may have to read each packet from its neighbour.
  packet_record* arrived;
  // By choice that this rank owns.
  std::int32_t* slot_of;
  std::int32_t* ordinals;
  // By slot, and once more.
  std::int32_t* totals;
  std::int32_t* starts;
  std::int64_t bytes;

  direct_scratch(std::byte* base, const direct_sizes& most) {
    array_layout memory(base);
    const auto words = [&](std::int64_t count) { return memory.take<std::int32_t>(count); };
    state = memory.take<direct_state>(1);
    each_token = memory.take<address>(most.tokens);
    records = memory.take<packet_record>(most.tokens * most.k);
    item_numbers = words(most.tokens * most.k);
    back_rows = words(most.tokens * most.k);
    first_item = words(most.ranks + 1);
    source_of = words(most.items + 1);
    first_choice = words(most.items + 1);
    token_row = words(most.items + 1);
    arrived = memory.take<packet_record>(most.items * most.k);
    slot_of = words(most.items * most.k);
    ordinals = words(most.items * most.k);
    totals = words(most.slots + 1);
    starts = words(most.slots + 1);
    bytes = memory.used();
  }
};

}  // namespace hmoe::detail
