/// @file
/// Where each of a batch's rows goes.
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
#include <hmoe/detail/dispatch/choices.hpp>
#include <hmoe/detail/dispatch/shape.hpp>

namespace hmoe {
namespace detail {

/// The start of a plan's memory: all that the host needs, so that one copy reads it back.
struct plan_head {
  plan_verdict* verdict = nullptr;
  std::int32_t* offsets = nullptr;
  std::int32_t* counts = nullptr;
  std::int32_t* inbox_failed = nullptr;  // whether this rank's lacks its rows, as after an overflow
  std::int32_t* sent = nullptr;          // [lane][peer]
  std::int32_t* received = nullptr;

  plan_head() = default;
  plan_head(array_layout& memory, const dispatch_shape& shape)
      : verdict(memory.take<plan_verdict>(1)),
        offsets(memory.take<std::int32_t>(shape.inbox.slots + 1)),
        counts(memory.take<std::int32_t>(shape.inbox.slots)),
        inbox_failed(memory.take<std::int32_t>(1)),
        sent(memory.take<std::int32_t>(std::int64_t{shape.block().lanes} * shape.ranks)),
        received(memory.take<std::int32_t>(std::int64_t{shape.block().lanes} * shape.ranks)) {}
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

struct plan_storage {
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
  }

  std::array<std::shared_ptr<void>, 2> keep_resources;
  memory_block block;
  plan_tables tables;
  std::vector<std::byte> host_copy;
  plan_head host;
  bool windows;  // whether its addresses are in the neighbours' inboxes
  bool counts_on_host = false;

  std::uint64_t owner = 0;   // the dispatcher's identity
  std::uint64_t number = 0;  // of the call that made it
  std::int64_t tokens = 0;
  std::int64_t inbox_rows = 0;
  std::vector<std::int32_t> experts;
  std::array<std::array<std::int64_t, most_stages + 1>, most_path_sets> items{};

  std::span<const std::int32_t> sent(const dispatch_shape& shape, int set, int hop) const {
    return shape.exact() ? lane(host.sent, shape, set, hop) : shape.bounds[set][hop].sent;
  }
  std::span<const std::int32_t> received(const dispatch_shape& shape, int set, int hop) const {
    return shape.exact() ? lane(host.received, shape, set, hop) : shape.bounds[set][hop].received;
  }

  /// With exact sizes.
  row_counts rows_needed(const dispatch_shape& shape) const {
    const auto total = [](std::span<const std::int32_t> rows) {
      return std::accumulate(rows.begin(), rows.end(), std::int64_t{0});
    };
    row_counts needed{.inbox = inbox_rows};
    for (int set = 0; set < shape.sets; ++set) {
      for (int hop = 0; hop < shape.hops(); ++hop) {
        needed.sent[shape.lane(set, hop)] = total(sent(shape, set, hop));
        needed.received[shape.lane(set, hop)] = total(received(shape, set, hop));
      }
    }
    return needed;
  }

 private:
  static std::span<const std::int32_t> lane(const std::int32_t* all, const dispatch_shape& shape, int set,
                                            int hop) {
    return {all + std::int64_t{shape.lane(set, hop)} * shape.ranks, static_cast<std::size_t>(shape.ranks)};
  }
};

}  // namespace detail

/// One routing, agreed among the ranks, with a copy of its weights. It owns no rows, and serves any number of
/// dispatches and combines, forward and backward. Copies share it; when the last goes, its memory is reused.
/// A CUDA graph uses the plan that it captured, so keep that one as long as the graph.
class plan {
 public:
  /// An empty plan, to assign to.
  plan() = default;
  /// @private
  explicit plan(std::shared_ptr<const detail::plan_storage> storage) : storage_(std::move(storage)) {}

  std::int64_t tokens() const { return storage().tokens; }
  /// Rows of an inbox, padding included. With fixed sizes it is the bound, and rows past the last of
  /// `offsets()` hold no data.
  std::int64_t inbox_rows() const { return storage().inbox_rows; }

  /// The expert in each of this rank's slots. On the host.
  std::span<const std::int32_t> local_experts() const { return storage().experts; }
  /// Each slot's first row, and then the end of the last one's padding. In the executor's memory.
  vector_view<const std::int32_t> offsets() const {
    return {storage().tables.head.offsets, std::ssize(local_experts()) + 1};
  }
  /// Each slot's rows, without padding. In the executor's memory.
  vector_view<const std::int32_t> counts() const {
    return {storage().tables.head.counts, std::ssize(local_experts())};
  }

  /// `offsets()` on the host. A GPU plan with fixed sizes has none.
  std::span<const std::int32_t> host_offsets() const {
    return {on_host().offsets, local_experts().size() + 1};
  }
  /// `counts()` on the host. A GPU plan with fixed sizes has none.
  std::span<const std::int32_t> host_counts() const { return {on_host().counts, local_experts().size()}; }

  /// @private
  friend const detail::plan_storage& storage_of(const plan& made) { return made.storage(); }

 private:
  const detail::plan_storage& storage() const {
    detail::require(storage_ != nullptr, "the plan is stale: it is empty, or was moved from.");
    return *storage_;
  }
  const detail::plan_head& on_host() const {
    detail::require(storage().counts_on_host,
                    "with sizing::fixed the counts stay on the GPU; read offsets() and counts() there.");
    return storage().host;
  }

  std::shared_ptr<const detail::plan_storage> storage_;
};

}  // namespace hmoe
