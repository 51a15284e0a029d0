// The few buffers that inboxes lease.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include <hmoe/detail/comm/rank_context.hpp>
#include <hmoe/detail/dispatch/memory/inbox_ranges.hpp>
#include <hmoe/detail/dispatch/memory/shape.hpp>

namespace hmoe::detail {

/// A buffer is a weight per row, a gradient per row, and then the rows.
struct inbox_layout {
  std::int64_t rows;
  std::int64_t most_rows;  // of any rank, so that the offsets are the same on all
  std::int64_t row_bytes;

  std::int64_t gradients_offset() const {
    return round_up(most_rows * std::int64_t{sizeof(float)}, block_alignment);
  }
  std::int64_t rows_offset() const { return 2 * gradients_offset(); }
  std::int64_t buffer_bytes() const {
    return rows_offset() +
           round_up(std::max<std::int64_t>(1, bounded_product(rows, row_bytes)), block_alignment);
  }
  std::int64_t bytes(int buffers) const { return bounded_product(buffer_bytes(), buffers); }
};

template <class Backend>
class inbox_pool {
 public:
  /// Local. `shared` has room for `count` buffers, or is null if no other rank will reach them.
  inbox_pool(rank_context<Backend>& ranks, const inbox_layout& layout, int count,
             std::unique_ptr<window<Backend>> shared)
      : layout_(layout), memory_(std::make_shared<backing>(count)) {
    memory_->keep_resources = ranks.keep_memory();
    memory_->shared = std::move(shared);
    if (memory_->shared) {
      bases_ = {ranks, memory_->shared->bases()};
    } else {
      memory_->own = memory_block(ranks.memory(), layout.bytes(count),
                                  "the inboxes; lower max_inbox_rows, max_tokens or inboxes");
    }
    std::byte* const base = memory_->shared ? memory_->shared->data() : memory_->own.data();
    for (int i = 0; i < count; ++i) {
      inbox_buffer& buffer = memory_->buffers[i];
      buffer.offset = i * layout.buffer_bytes();
      buffer.room = layout.rows;
      std::byte* const start = base + buffer.offset;
      buffer.weights = reinterpret_cast<float*>(start);
      buffer.gradients = reinterpret_cast<float*>(start + layout.gradients_offset());
      buffer.rows = start + layout.rows_offset();
      memory_->listings.push_back(inbox_ranges::claim(start, layout.buffer_bytes(), share(buffer)));
    }
  }

  const inbox_layout& layout() const { return layout_; }
  std::byte* const* bases() const { return bases_.data(); }

  /// A free buffer, as an inbox of `plan`, or with none for a call to borrow.
  lease take(const plan_summary* plan) const {
    const auto found = std::ranges::find_if(memory_->buffers, is_free);
    require(found != memory_->buffers.end(), "all ", memory_->buffers.size(),
            " inboxes are in use; let one go, or raise the inboxes option.");
    found->plan = plan;
    ++found->use;
    return lease(share(*found));
  }

  /// For a call that needs a buffer only to name one.
  const inbox_buffer* any() const { return &memory_->buffers.front(); }

  std::int64_t free_count() const { return std::ranges::count_if(memory_->buffers, is_free); }
  bool in_use() const { return free_count() < std::ssize(memory_->buffers); }
  bool owns(const lease& held) const {
    return std::ranges::any_of(memory_->buffers, [&](const inbox_buffer& own) { return &own == held.get(); });
  }

 private:
  struct backing {
    explicit backing(int count) : buffers(count) {}

    std::array<std::shared_ptr<void>, 2> keep_resources;
    std::unique_ptr<window<Backend>> shared;
    memory_block own;
    std::vector<inbox_buffer> buffers;
    std::vector<std::shared_ptr<void>> listings;  // last, so that they end before the memory can be reused
  };

  static bool is_free(const inbox_buffer& buffer) { return buffer.holders == 0; }
  std::shared_ptr<inbox_buffer> share(inbox_buffer& buffer) const { return {memory_, &buffer}; }

  inbox_layout layout_;
  std::shared_ptr<backing> memory_;
  table<std::byte*> bases_;
};

}  // namespace hmoe::detail
