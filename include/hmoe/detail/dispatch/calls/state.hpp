// Builds a dispatcher's parts in turn, between the ranks' agreements, and ends them.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>

#include <hmoe/detail/dispatch/calls/runner.hpp>
#include <hmoe/detail/dispatch/calls/view_checks.hpp>
#include <hmoe/detail/placement/expert_mover.hpp>

namespace hmoe::detail {

inline option_list list_options(const dispatcher_options& options, element_type type) {
  const auto one_of = [](auto value, std::initializer_list<const char*> names) {
    const auto index = static_cast<std::size_t>(value);
    return index < names.size() ? std::data(names)[index] : "an unknown value";
  };
  return {{"what to construct", "a dispatcher"},
          {"the element type", name_of(type)},
          {"experts", text(options.experts)},
          {"top_k", text(options.top_k)},
          {"hidden", text(options.hidden)},
          {"max_tokens", text(options.max_tokens)},
          {"summation", one_of(options.summation, {"by_node", "by_choice"})},
          {"sizing", one_of(options.sizing, {"exact", "fixed"})},
          {"weighting", one_of(options.weighting, {"output", "input", "expert"})},
          {"row_alignment", text(options.row_alignment)},
          {"rows_per_expert", text(options.rows_per_expert)},
          {"max_inbox_rows", text(options.max_inbox_rows)},
          {"max_row_bytes", text(options.max_row_bytes)},
          {"inboxes", text(options.inboxes)},
          {"spare_slots", text(options.spare_slots)}};
}

template <class Backend>
class dispatch_state {
  static_assert(dispatch_backend<Backend>, "for a cuda_executor, include <hmoe/cuda.cuh>");

 public:
  dispatch_state(std::shared_ptr<Backend> backend, std::unique_ptr<any_transport> world,
                 const dispatcher_options& options, element_type type)
      : context_(std::move(backend), std::move(world), options.exchange, list_options(options, type)),
        experts_(context_) {
    succeed_together(context_.peers(), [&] {
      shape_.emplace(options, type, context_.size());
      routes_.emplace(context_.nodes(), options.exchange.algorithm, context_.rank());
      claim_workspace();
    });
    dense_.emplace(context_, options.exchange, largest_count_bytes(*shape_));
    buffers_.emplace(context_, *shape_, *routes_, workspace());
    succeed_together(context_.peers(), [&] {
      tables_.emplace(context_, routes_->own_tokens);
      ledger_.emplace(context_, *shape_, *routes_);
      errors_.emplace(context_, *shape_);
      parts_.emplace(dispatch_parts<Backend>{context_, *shape_, *routes_, *tables_, *dense_, *buffers_,
                                             *ledger_, *errors_});
      runner_.emplace(*parts_);
    });
    identity_ = context_.peers().current().object;
  }
  dispatch_state(const dispatch_state&) = delete;
  dispatch_state& operator=(const dispatch_state&) = delete;
  ~dispatch_state() {
    runner_->queue().close();
    context_.io().drain();
    // While a failed call's work can still reach the workspace, no other dispatcher may have it.
    const vector_view<std::byte> given = workspace();
    if (workspace_claim_) keep_while_in_flight({given.begin(), given.end()}, std::move(workspace_claim_));
  }

  void keep_while_in_flight(std::span<const std::byte> memory, std::shared_ptr<void> owner) {
    if (auto later = context_.peers().in_flight()->deferral_for(memory, Backend::asynchronous)) {
      later->held = std::move(owner);
      deferred_releases::add(*std::move(later));
    }
  }

  /// Only for what split calls leave alone.
  dispatch_parts<Backend>& parts() { return *parts_; }
  /// The parts, once no split call is using them.
  dispatch_parts<Backend>& idle_parts() {
    runner_->queue().join();
    return *parts_;
  }
  call_runner<Backend>& runner() { return *runner_; }
  expert_mover<Backend>& experts() { return experts_; }
  view_checks<Backend> checks() const { return {context_.backend(), *shape_, workspace(), identity_}; }

 private:
  vector_view<std::byte> workspace() const {
    return workspace_claim_ ? shape_->options.workspace : vector_view<std::byte>{};
  }

  /// Two dispatchers may be at work at once, on other threads or streams, so a workspace serves only the
  /// first.
  void claim_workspace() {
    const vector_view<std::byte> given = shape_->options.workspace;
    check_view(context_.backend(), "the workspace", given, given.size);
    if (given.size == 0) return;
    constexpr std::uintptr_t widest_move = 16;
    require(reinterpret_cast<std::uintptr_t>(given.data) % widest_move == 0,
            "the workspace is not aligned to ", widest_move, " bytes.");
    // The user could free or reuse it while a late message of a failed call still reaches it.
    if (context_.peers().may_touch_after_failure(Backend::host_can_read)) return;
    workspace_claim_ = address_ranges<const void*>::claim(given.data, given.size, this);
  }

  rank_context<Backend> context_;
  expert_mover<Backend> experts_;
  // Optional only because each is built in its turn.
  std::optional<dispatch_shape> shape_;
  std::optional<rank_routes> routes_;
  std::shared_ptr<void> workspace_claim_;
  std::optional<dense_exchange<Backend>> dense_;
  std::optional<buffers<Backend>> buffers_;
  std::optional<route_tables> tables_;
  std::optional<plan_ledger<Backend>> ledger_;
  std::optional<plan_errors<Backend>> errors_;
  std::optional<dispatch_parts<Backend>> parts_;
  std::optional<call_runner<Backend>> runner_;
  std::uint64_t identity_ = 0;
};

}  // namespace hmoe::detail
