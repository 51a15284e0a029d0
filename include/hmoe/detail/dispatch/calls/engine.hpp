// A dispatcher's calls, free of the element type and the transport, so that they are compiled once for each
// backend. engine_impl.hpp defines them. Each path, the formats and the backward pass have members of their
// own, so that a program compiles only those that it calls.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include <hmoe/detail/comm/any_transport.hpp>
#include <hmoe/detail/dispatch/calls/arguments.hpp>
#include <hmoe/dispatch/options.hpp>
#include <hmoe/dispatch/placement.hpp>
#include <hmoe/dispatch/reports.hpp>

namespace hmoe::detail {

template <class Backend>
class dispatch_state;

/// A call with no comment is its namesake in `dispatcher`.
template <class Backend>
class dispatch_engine {
 public:
  dispatch_engine(std::shared_ptr<Backend> backend, std::unique_ptr<any_transport> world,
                  const dispatcher_options& options, element_type type);
  dispatch_engine(const dispatch_engine&) = delete;
  dispatch_engine& operator=(const dispatch_engine&) = delete;
  ~dispatch_engine();

  hmoe::plan plan(const plan_call& asked);

  /// What calls in a format need.
  static const row_coder<Backend>* coder();
  // Each checks its call and runs it, or with `split` begins it on the queue of split calls.
  call_result move(const hmoe::plan& made, const row_call& asked, bool split,
                   const row_coder<Backend>* formats);
  call_result move_gradients(const hmoe::plan& made, const row_call& asked, bool split);
  call_result dispatch(dispatch_path path, const plan_call& routed, const row_call& asked, bool split,
                       const row_coder<Backend>* formats);
  call_result dispatch_shared(const plan_call& routed, const row_call& asked, bool split,
                              const row_coder<Backend>* formats);
  void wait(call_result& begun);
  /// As `wait`, where nobody can catch a refusal.
  void wait_unseen(const call_result& begun);
  call_result lease(const hmoe::plan& made, std::int64_t width, std::int64_t element_bytes);

  void decode(const coded_rows& rows, const any_view& output);
  std::int64_t arranged_bytes(const coded_rows& rows, scale_layout layout) const;
  void arrange_scales(const coded_rows& rows, scale_layout layout, vector_view<std::byte> output);

  /// Refuses a pipeline of so many parts, or one that lacks inboxes.
  void check_pipeline(std::int64_t parts);
  /// Refuses a pipeline's view that does not have a row of `width` for each of its tokens.
  void check_token_rows(const char* name, const any_view& rows, std::int64_t tokens, std::int64_t width);
  /// Refuses a view that is not `[made.inbox_rows(), width]`.
  void check_inbox_rows(const hmoe::plan& made, const char* name, const any_view& rows, std::int64_t width);
  /// Refuses a plan that another dispatcher made.
  void check_plan(const hmoe::plan& made);
  /// This rank is leaving a collective call that the others may be in.
  void count_refusal();
  /// Holds `owner` while a failed call's messages can still reach `memory`.
  void keep_while_in_flight(std::span<const std::byte> memory, std::shared_ptr<void> owner);
  /// Poisons the dispatcher, and tells the peers why.
  void abort_call(const std::string& cause);

  const hmoe::placement& placement() const;
  void set_placement(const hmoe::placement& where);
  /// `sum_replicas` if `summed`.
  void move_experts(const hmoe::placement& from, const any_view& from_rows, const hmoe::placement& to,
                    const any_view& to_rows, bool summed);

  int rank() const;
  const topology& nodes() const;
  const dispatcher_options& options() const;
  const algorithm_choice& chosen_algorithm() const;
  const std::string& why_no_windows() const;
  std::optional<error> status();
  void synchronize();
  dispatch_counters counters();

 private:
  std::unique_ptr<dispatch_state<Backend>> state_;
};

}  // namespace hmoe::detail
