// A plan's memory.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <memory_resource>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include <hmoe/detail/core/rows.hpp>
#include <hmoe/detail/dispatch/calls.hpp>
#include <hmoe/detail/dispatch/choices.hpp>
#include <hmoe/detail/dispatch/shape.hpp>
#include <hmoe/detail/values/plan_summary.hpp>

namespace hmoe::detail {

/// The start of a plan's memory: all that the host needs, so that one copy reads it back.
struct plan_head {
  plan_verdict* verdict = nullptr;
  std::int32_t* offsets = nullptr;
  std::int32_t* counts = nullptr;
  std::int32_t* inbox_failed = nullptr;  // whether this rank's lacks its rows, as after an overflow
  std::int32_t* sent = nullptr;          // [set-hop][peer]
  std::int32_t* received = nullptr;

  plan_head() = default;
  plan_head(array_layout& memory, const dispatch_shape& shape)
      : verdict(memory.take<plan_verdict>(1)),
        offsets(memory.take<std::int32_t>(shape.inbox.slots + 1)),
        counts(memory.take<std::int32_t>(shape.inbox.slots)),
        inbox_failed(memory.take<std::int32_t>(1)),
        sent(memory.take<std::int32_t>(std::int64_t{shape.block().set_hops} * shape.ranks)),
        received(memory.take<std::int32_t>(std::int64_t{shape.block().set_hops} * shape.ranks)) {}
};

struct plan_tables {
  plan_head head;
  std::int64_t head_bytes = 0;
  std::array<std::array<address*, most_stages + 1>, most_path_sets> addresses{};
  std::int64_t bytes = 0;

  plan_tables(std::byte* base, const dispatch_shape& shape) {
    array_layout memory(base);
    head = {memory, shape};
    head_bytes = memory.used();
    for (int set = 0; set < shape.sets; ++set) {
      for (int level = 0; level <= shape.hops(); ++level) {
        addresses[set][level] =
            memory.take<address>(shape.most_items(set, level) * shape.choices_per_item(set, level));
      }
    }
    bytes = memory.used();
  }
};

/// What the plans of every path have.
struct plan_base : plan_summary {
  std::uint64_t owner = 0;   // the dispatcher's identity
  std::uint64_t number = 0;  // of the call that made it
  dispatch_path path = dispatch_path::planned;
};

struct plan_storage : plan_base {
  plan_storage(const dispatch_shape& shape, std::pmr::memory_resource* resource,
               std::array<std::shared_ptr<void>, 2> resources)
      : keep_resources(std::move(resources)),
        block(resource, plan_tables(nullptr, shape).bytes, "a plan, whose size max_tokens and top_k set"),
        tables(block.data(), shape),
        host_copy(tables.head_bytes),
        windows(shape.windows) {
    array_layout memory(host_copy.data());
    host = {memory, shape};
    experts.reserve(shape.inbox.slots);
    offsets = tables.head.offsets;
    counts = tables.head.counts;
    host_offsets = host.offsets;
    host_counts = host.counts;
  }

  std::array<std::shared_ptr<void>, 2> keep_resources;
  memory_block block;
  plan_tables tables;
  std::vector<std::byte> host_copy;
  plan_head host;
  bool windows;  // whether its addresses are in the neighbours' inboxes

  std::array<std::array<std::int64_t, most_stages + 1>, most_path_sets> items{};

  std::span<const std::int32_t> sent(const dispatch_shape& shape, int set, int hop) const {
    return shape.exact() ? rows_by_peer(host.sent, shape, set, hop) : shape.bounds[set][hop].sent;
  }
  std::span<const std::int32_t> received(const dispatch_shape& shape, int set, int hop) const {
    return shape.exact() ? rows_by_peer(host.received, shape, set, hop) : shape.bounds[set][hop].received;
  }

  /// With exact sizes.
  row_counts rows_needed(const dispatch_shape& shape) const {
    const auto total = [](std::span<const std::int32_t> rows) {
      return std::accumulate(rows.begin(), rows.end(), std::int64_t{0});
    };
    row_counts needed{.inbox = inbox_rows};
    for (int set = 0; set < shape.sets; ++set) {
      for (int hop = 0; hop < shape.hops(); ++hop) {
        needed.sent[shape.set_hop_of(set, hop)] = total(sent(shape, set, hop));
        needed.received[shape.set_hop_of(set, hop)] = total(received(shape, set, hop));
      }
    }
    return needed;
  }

 private:
  static std::span<const std::int32_t> rows_by_peer(const std::int32_t* all, const dispatch_shape& shape,
                                                    int set, int hop) {
    return {all + std::int64_t{shape.set_hop_of(set, hop)} * shape.ranks,
            static_cast<std::size_t>(shape.ranks)};
  }
};

}  // namespace hmoe::detail
