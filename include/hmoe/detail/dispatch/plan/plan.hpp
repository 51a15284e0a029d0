// A plan: a list of hops, and for each level between them, where each item's rows come from and go.
//
// Level 0 is the rank's own tokens, and level h + 1 is what hop h brings. The last level's choices are in
// inboxes.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include <hmoe/detail/dispatch/memory/room.hpp>
#include <hmoe/detail/values/plan_summary.hpp>

namespace hmoe::detail {

struct plan_totals {
  plan_verdict verdict;
  problem own;  // what this rank must tell the others with the rows that return
  std::int32_t inbox_failed;
  std::int32_t live_rows;              // of the inbox, padding included
  std::int32_t live_items[most_hops];  // that each hop brings, if they were counted
  batch_prints prints;
};

/// For each hop, a scan of its packets' items and then of their results.
struct packet_counts {
  std::int32_t* sums = nullptr;
  std::int32_t peers = 0;  // the most in any hop

  HMOE_HOST_DEVICE std::int32_t per_hop() const { return 2 * peers + 1; }
  HMOE_HOST_DEVICE std::int32_t* of_hop(int hop) const { return sums + std::int64_t{hop} * per_hop(); }
  HMOE_HOST_DEVICE packet_starts items(int hop) const { return {of_hop(hop)}; }
  HMOE_HOST_DEVICE packet_starts results(int hop) const { return {of_hop(hop) + peers}; }
  HMOE_HOST_DEVICE packet_rows total(int hop) const { return {items(hop)[peers], results(hop)[peers]}; }
};

/// The start of a plan's memory: all that the host needs, so that one copy reads it back.
struct plan_head {
  plan_totals* totals;
  std::int32_t* offsets;
  std::int32_t* counts;
  packet_counts sent;
  packet_counts arrived;
  std::int64_t bytes;

  /// With no base it only measures.
  plan_head(std::byte* base, const dispatch_shape& shape, const rank_routes& routes) {
    array_layout memory(base);
    totals = memory.take<plan_totals>(1);
    offsets = memory.take<std::int32_t>(shape.slots + 1);
    counts = memory.take<std::int32_t>(shape.slots);
    for (packet_counts* side : {&sent, &arrived}) {
      side->peers = routes.most_peers;
      side->sums = memory.take<std::int32_t>(
          std::int64_t{larger(routes.hops(), routes.roles.hop_count)} * side->per_hop() + 1);
    }
    bytes = memory.used();
  }
};

struct plan_level {
  std::int64_t items = 0;              // the most, unless the counts are on the host
  const std::int32_t* live = nullptr;  // or else their number
  address* sources = nullptr;          // by item: where its row arrives
  address* onward = nullptr;           // by choice: where that row goes
  address* terms = nullptr;            // by choice: where its result comes back
  address* returns = nullptr;          // by result: where the sum of those goes
};

struct plan_storage : plan_summary {
  std::uint64_t owner = 0;        // the dispatcher's identity
  std::uint64_t number = 0;       // of the call that made it
  mutable bool captured = false;  // a replay may then use it at any time, so it is never reused
  dispatch_path path = dispatch_path::planned;
  plan_layout layout;
  std::array<plan_level, most_hops + 1> levels{};

  std::array<std::shared_ptr<void>, 2> keep_resources;
  memory_block block;
  std::vector<std::byte> host_copy;
  plan_head head;
  plan_head host;

  template <class Context>
  plan_storage(Context& ranks, const dispatch_shape& shape, const rank_routes& routes, const room& most)
      : keep_resources(ranks.keep_memory()),
        block(ranks.memory(), bytes_for(shape, routes, most), "a plan, whose size the tokens and top_k set"),
        host_copy(Context::backend_type::host_can_read ? 0 : plan_head(nullptr, shape, routes).bytes),
        head(block.data(), shape, routes),
        host(host_copy.empty() ? block.data() : host_copy.data(), shape, routes) {
    experts.reserve(shape.slots);
    top_k = shape.k;
    offsets = head.offsets;
    counts = head.counts;
    host_offsets = host.offsets;
    host_counts = host.counts;
    live_rows = &head.totals->live_rows;
  }

  static std::int64_t bytes_for(const dispatch_shape& shape, const rank_routes& routes, const room& most) {
    return plan_head(nullptr, shape, routes).bytes +
           bounded_product(most[room::tokens] + most[room::items],
                           addresses_per_item(shape) * std::int64_t{sizeof(address)});
  }

  const plan_level& last_level() const { return levels[layout.hop_count]; }

  /// Gives each level its tables, for as many items as the layout has.
  void lay_out(const dispatch_shape& shape) {
    auto* next = reinterpret_cast<address*>(block.data() + head.bytes);
    const auto take = [&](std::int64_t count) { return std::exchange(next, next + count); };
    for (int index = 0; index <= layout.hop_count; ++index) {
      const bool brought = index > 0 && layout.planner != planner_kind::shared;
      plan_level& level = levels[index];
      level.items = brought ? layout.hops[index - 1].arrived.items : tokens;
      level.live = brought ? live_items(head, index - 1) : nullptr;
      level.sources = take(level.items);
      level.returns = take(level.items * shape.results_per_item());
      level.onward = take(level.items * shape.k);
      // Rows come back from an inbox the way that they went in.
      level.terms = index == layout.hop_count ? level.onward : take(level.items * shape.k);
    }
    // Those of an inbox of tokens go where the last level needs no `terms`.
    token_slots = path == dispatch_path::tokens ? reinterpret_cast<std::int32_t*>(next) : nullptr;
    token_weights = path == dispatch_path::tokens
                        ? reinterpret_cast<float*>(
                              token_slots + (shape.exact() ? last_level().items : inbox_rows) * shape.k)
                        : nullptr;
  }

  /// Once the counts are on the host.
  void note_live_items() {
    for (int index = 1; index <= layout.hop_count; ++index) {
      levels[index].items = *live_items(host, index - 1);
      levels[index].live = nullptr;
    }
  }

 private:
  const std::int32_t* live_items(const plan_head& in, int hop) const {
    return layout.planner == planner_kind::counted ? &in.totals->live_items[hop]
                                                   : in.arrived.of_hop(hop) + in.arrived.peers;
  }
  static std::int64_t addresses_per_item(const dispatch_shape& shape) {
    return 1 + shape.results_per_item() + 2 * std::int64_t{shape.k};
  }
};

}  // namespace hmoe::detail
