/// @file
/// The rows that a rank's experts work on.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <utility>

#include <hmoe/detail/values/coded_parts.hpp>
#include <hmoe/detail/values/lease.hpp>
#include <hmoe/dispatch/plan.hpp>

namespace hmoe {

template <class T>
class inbox;

/// One slot's rows, without padding.
template <class T>
struct expert_rows {
  std::int32_t expert;  ///< The id of the expert in the slot.
  matrix_view<T> rows;  ///< Its rows, by source rank and then token.
};

/// A range of `expert_rows`, one for each of the rank's slots.
template <class T>
class rows_by_expert {
 public:
  /// `rows` is any matrix in the inbox's order. A GPU plan with fixed sizes cannot be split on the host, and
  /// nor can one of `dispatch_tokens`.
  rows_by_expert(plan made, matrix_view<T> rows) : plan_(std::move(made)), rows_(rows) {
    detail::require(rows.rows >= plan_.host_offsets().back(), "rows has ", rows.rows,
                    " rows, but the plan has ", plan_.host_offsets().back(), ".");
  }

  /// The number of this rank's slots.
  std::int64_t size() const { return std::ssize(plan_.local_experts()); }
  /// The rows of a slot below `size()`.
  expert_rows<T> operator[](std::int64_t slot) const {
    return {plan_.local_experts()[slot], rows_.slice(plan_.host_offsets()[slot], plan_.host_counts()[slot])};
  }

  /// For range-based `for` loops. It is valid while its range lives.
  struct iterator {
    const rows_by_expert* range;  ///< What it walks through.
    std::int64_t slot;            ///< Its position.

    /// The slot's expert and rows.
    expert_rows<T> operator*() const { return (*range)[slot]; }
    /// Moves to the next slot.
    iterator& operator++() {
      ++slot;
      return *this;
    }
    /// Whether both are at the same slot of the same range.
    bool operator==(const iterator&) const = default;
  };
  /// The first slot.
  iterator begin() const { return {this, 0}; }
  /// One past the last slot.
  iterator end() const { return {this, size()}; }

 private:
  friend class inbox<T>;

  detail::lease buffer_;  // a loop over a temporary inbox must keep its rows
  plan plan_;
  matrix_view<T> rows_;
};

/// `[plan.inbox_rows(), width]` rows in the executor's memory, ordered by slot, then source rank, then token.
/// It holds one of the dispatcher's buffers until its last copy is destroyed or assigned to. All members are
/// local.
template <class T>
class inbox {
 public:
  /// An empty inbox, to assign to.
  inbox() = default;
  /// @private
  inbox(hmoe::plan made, detail::lease buffer, matrix_view<T> rows, const detail::coded_layout& layout,
        row_format format)
      : plan_(std::move(made)), buffer_(std::move(buffer)), rows_(rows), layout_(layout), format_(format) {}

  /// The plan that orders the rows.
  const hmoe::plan& plan() const {
    check_not_moved();
    return plan_;
  }
  /// Valid while the inbox lives. Experts may overwrite them with their output.
  matrix_view<T> rows() const {
    check_not_moved();
    return rows_;
  }
  /// The routing's weight of each row; 0 for padding. Unspecified for a lease.
  vector_view<const float> weights() const { return {buffer_ ? buffer_->weights : nullptr, rows().rows}; }
  /// The rows of each slot, as a range that keeps them alive. It throws as `rows_by_expert` does.
  rows_by_expert<T> by_expert() const {
    rows_by_expert<T> range(plan_, rows());
    range.buffer_ = buffer_;
    return range;
  }

  /// For quantised rows: their codes, which are `rows()`, and their scales. Each row's parts lie together, so
  /// mind the strides.
  coded_rows coded() const
    requires std::same_as<T, std::byte>
  {
    coded_rows parts = detail::parts_of(rows().data, rows_.rows, layout_, format_);
    if (!buffer_) return parts;
    parts.origin = {rows_.data, rows_.rows * rows_.stride, summary_of(plan_).name,
                    rows_.data == buffer_->rows ? buffer_->use.load() : 0};
    return parts;
  }

 private:
  /// A move takes the buffer and leaves the view; an empty inbox has neither.
  void check_not_moved() const {
    detail::require(buffer_ || rows_.data == nullptr, "this inbox was moved from.");
  }

  hmoe::plan plan_;
  detail::lease buffer_;
  matrix_view<T> rows_;
  detail::coded_layout layout_;
  row_format format_ = row_format::none;
};

/// What a dispatch of `quantize(...)` or of `coded_rows` gives.
using coded_inbox = inbox<std::byte>;

}  // namespace hmoe
