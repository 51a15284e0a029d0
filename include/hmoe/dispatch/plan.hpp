/// @file
/// Where each of a batch's rows goes.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <utility>

#include <hmoe/core/view.hpp>
#include <hmoe/detail/values/plan_summary.hpp>
#include <hmoe/detail/values/require.hpp>

namespace hmoe {

/// One routing, agreed among the ranks, with a copy of its weights. It owns no rows, and serves any number of
/// dispatches and combines, forward and backward. Copies share it; when the last goes, its memory is reused.
/// One that a CUDA graph has captured stays as long as its dispatcher.
///
/// All members are local. Those of an empty plan throw `errc::invalid_argument`.
class plan {
 public:
  /// An empty plan, to assign to.
  plan() = default;
  /// @private
  explicit plan(std::shared_ptr<const detail::plan_summary> summary) : summary_(std::move(summary)) {}

  /// The rows of this rank's routing, padding included.
  std::int64_t tokens() const { return summary().tokens; }
  /// Rows of an inbox, padding included. With fixed sizes it is the bound, and rows past the last of
  /// `offsets()` hold no data.
  std::int64_t inbox_rows() const { return summary().inbox_rows; }

  /// The expert in each of this rank's slots. On the host.
  std::span<const std::int32_t> local_experts() const { return summary().experts; }
  /// Each slot's first row, and then the end of the last one's padding. In the executor's memory. A plan of
  /// `dispatch_tokens` has none.
  vector_view<const std::int32_t> offsets() const {
    check_by_expert();
    return {summary().offsets, std::ssize(local_experts()) + 1};
  }
  /// Each slot's rows, without padding. In the executor's memory.
  vector_view<const std::int32_t> counts() const { return {summary().counts, std::ssize(local_experts())}; }

  /// `offsets()` on the host. A GPU plan with fixed sizes has none.
  std::span<const std::int32_t> host_offsets() const {
    check_by_expert();
    return {on_host().host_offsets, local_experts().size() + 1};
  }
  /// `counts()` on the host. A GPU plan with fixed sizes has none.
  std::span<const std::int32_t> host_counts() const {
    return {on_host().host_counts, local_experts().size()};
  }

  /// @private
  friend const detail::plan_summary& summary_of(const plan& made) { return made.summary(); }

 private:
  const detail::plan_summary& summary() const {
    detail::require(summary_ != nullptr, "the plan is stale: it is empty, or was moved from.");
    return *summary_;
  }
  void check_by_expert() const {
    detail::require(summary().token_slots == nullptr,
                    "dispatch_tokens made this plan, so its rows are by token, and not by expert; use the "
                    "inbox's slots().");
  }
  const detail::plan_summary& on_host() const {
    detail::require(summary().counts_on_host,
                    "with sizing::fixed the counts stay on the GPU; read offsets() and counts() there.");
    return summary();
  }

  std::shared_ptr<const detail::plan_summary> summary_;
};

}  // namespace hmoe
