/// @file
/// The memory that a dispatcher needs.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include <hmoe/detail/comm/agreement.hpp>
#include <hmoe/detail/dispatch/counting.hpp>
#include <hmoe/detail/dispatch/growth.hpp>
#include <hmoe/dispatch/plan.hpp>

namespace hmoe {
namespace detail {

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
  record* own_records;
  record* sent_records;
  record* received_records;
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
    arrivals = words(std::int64_t{shape.block().lanes} * shape.ranks);
    outbound = words(message_words);
    inbound = words(message_words);
    totals = words(shape.inbox.slots);
    starts = words(shape.inbox.slots + 1);
    peer_counts = words(shape.ranks);
    peer_starts = words(shape.ranks + 1);
    own_records = memory.take<record>(choices);
    sent_records = memory.take<record>(most_sent_records);
    received_records = memory.take<record>(most_received_records);
    bytes = memory.used();
  }
};

}  // namespace detail

/// Bytes of the executor's memory on one rank. docs/dispatch.md gives the formula. Where buffers grow with
/// use, the first three are the most that they can reach.
struct memory_needs {
  std::int64_t inboxes = 0;    ///< All of them. With windows, in /dev/shm or a `cudaMalloc` block.
  std::int64_t workspace = 0;  ///< Staging and planning. It covers a fall-back from windows to messages.
  std::int64_t per_plan = 0;   ///< For each plan that is alive.
  std::int64_t initial_inboxes = 0;    ///< What a new dispatcher has of `inboxes`.
  std::int64_t initial_workspace = 0;  ///< What it has of `workspace`, and enough for `options.workspace`.
};

/// What `make_dispatcher<T>` would need on this rank of these nodes: by default those of the options, or else
/// a lone rank. Local; allocates none of it.
template <element T>
memory_needs workspace_bytes(const dispatcher_options& options, topology nodes = {}, int rank = 0) {
  if (nodes.ranks() == 0) nodes = options.exchange.topology;
  if (nodes.ranks() == 0) nodes = topology::from_sizes({1});
  detail::require_in_range("rank", rank, 0, nodes.ranks() - 1);
  detail::check_options(options.exchange, nodes.ranks());
  memory_needs needs;
  for (const bool windows : {options.exchange.windows, false}) {
    const detail::dispatch_shape shape(options, detail::type_of<T>, nodes, rank, windows);
    const detail::inbox_shape& inbox = shape.inbox;
    needs.inboxes = detail::inbox_layout{inbox.rows, inbox.rows, inbox.row_bytes}.bytes(options.inboxes);
    needs.initial_inboxes = detail::starting_layout(inbox).bytes(options.inboxes);
    needs.initial_workspace =
        std::max(needs.initial_workspace, detail::workspace(nullptr, detail::starting_shape(shape)).bytes);
    needs.workspace = std::max(needs.workspace, detail::workspace(nullptr, shape).bytes);
    needs.per_plan = std::max(needs.per_plan, detail::plan_tables(nullptr, shape).bytes);
  }
  return needs;
}

}  // namespace hmoe
