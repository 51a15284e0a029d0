/// @file
/// The tokens that a rank's experts work on, for kernels that take each token once.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <utility>

#include <hmoe/dispatch/inbox.hpp>

namespace hmoe {

/// A row for each token that chose an expert of this rank, by source rank and then token, with its choices
/// beside it. Like an `inbox`, it holds one of the dispatcher's buffers until its last copy goes. All members
/// are local, and all views are in the executor's memory.
template <class T>
class token_inbox {
 public:
  /// An empty one, to assign to.
  token_inbox() = default;
  /// @private
  explicit token_inbox(inbox<T> arrived) : arrived_(std::move(arrived)) {}

  /// The plan, for `combine_tokens` and the backward calls. Its `counts()` are each slot's choices.
  const hmoe::plan& plan() const { return arrived_.plan(); }
  /// `[n, hidden]`. With fixed sizes n is the bound, and the rows past `live_rows()` hold no data.
  matrix_view<T> rows() const { return arrived_.rows(); }
  /// `[n, k]`: an index into `plan().local_experts()`, or `no_expert` for a choice that lives elsewhere. Rows
  /// that hold no data have only `no_expert`.
  matrix_view<const std::int32_t> slots() const {
    return by_choice<const std::int32_t>(summary_of(plan()).token_slots);
  }
  /// `[n, k]`: the routing's weights, and 0 where `slots()` has `no_expert`.
  matrix_view<const float> weights() const {
    return by_choice<const float>(summary_of(plan()).token_weights);
  }
  /// One number: how many of the rows hold tokens.
  vector_view<const std::int32_t> live_rows() const { return {summary_of(plan()).live_rows, 1}; }
  /// As `inbox::coded`.
  coded_rows coded() const
    requires std::same_as<T, std::byte>
  {
    return arrived_.coded();
  }

 private:
  template <class Value>
  matrix_view<Value> by_choice(Value* data) const {
    return {data, rows().rows, summary_of(plan()).top_k};
  }

  inbox<T> arrived_;
};

}  // namespace hmoe
