// Defines a dispatcher's calls.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <hmoe/detail/dispatch/calls/call_builder.hpp>
#include <hmoe/detail/dispatch/calls/engine.hpp>
#include <hmoe/detail/dispatch/calls/placement_calls.hpp>
#include <hmoe/detail/dispatch/calls/planning_calls.hpp>
#include <hmoe/detail/dispatch/calls/scale_layouts.hpp>

namespace hmoe::detail {

template <class Backend>
dispatch_engine<Backend>::dispatch_engine(std::shared_ptr<Backend> backend,
                                          std::unique_ptr<any_transport> world,
                                          const dispatcher_options& options, element_type type)
    : state_(std::make_unique<dispatch_state<Backend>>(std::move(backend), std::move(world), options, type)) {
}

template <class Backend>
dispatch_engine<Backend>::~dispatch_engine() = default;

template <class Backend>
plan dispatch_engine<Backend>::plan(const plan_call& asked) {
  return call_builder<Backend>(*state_, make_plan<Backend>, nullptr)
      .planning(dispatch_path::planned, asked, nullptr, false)
      .made;
}

template <class Backend>
const row_coder<Backend>* dispatch_engine<Backend>::coder() {
  static constexpr row_coder<Backend> all{quantize_tokens<Backend>, encode_results<Backend>,
                                          decode_results<Backend>};
  return &all;
}

template <class Backend>
call_result dispatch_engine<Backend>::move(const hmoe::plan& made, const row_call& asked, bool split,
                                           const row_coder<Backend>* formats) {
  return call_builder<Backend>(*state_, move_along_plan<Backend>, formats).along(made, asked, split);
}

template <class Backend>
call_result dispatch_engine<Backend>::move_gradients(const hmoe::plan& made, const row_call& asked,
                                                     bool split) {
  return call_builder<Backend>(*state_, move_along_plan<Backend, true>, nullptr).along(made, asked, split);
}

template <class Backend>
call_result dispatch_engine<Backend>::dispatch(dispatch_path path, const plan_call& routed,
                                               const row_call& asked, bool split,
                                               const row_coder<Backend>* formats) {
  return call_builder<Backend>(*state_, dispatch_own_tokens<Backend>, formats)
      .planning(path, routed, &asked, split);
}

template <class Backend>
call_result dispatch_engine<Backend>::dispatch_shared(const plan_call& routed, const row_call& asked,
                                                      bool split, const row_coder<Backend>* formats) {
  return call_builder<Backend>(*state_, dispatch_shared_tokens<Backend>, formats)
      .planning(dispatch_path::shared, routed, &asked, split);
}

template <class Backend>
void dispatch_engine<Backend>::wait(call_result& begun) {
  state_->runner().wait(begun);
}

template <class Backend>
void dispatch_engine<Backend>::wait_unseen(const call_result& begun) {
  state_->runner().wait_unseen(begun);
}

template <class Backend>
call_result dispatch_engine<Backend>::lease(const hmoe::plan& made, std::int64_t width,
                                            std::int64_t element_bytes) {
  const plan_storage& stored = state_->checks().own(made);
  state_->checks().width("the lease", width, element_bytes);
  return {.made = made,
          .buffer = state_->parts().memory.take_inbox(&stored, &stored),
          .width = width,
          .stride = width * element_bytes};
}

template <class Backend>
void dispatch_engine<Backend>::decode(const coded_rows& rows, const any_view& output) {
  const view_checks<Backend> checks = state_->checks();
  checks.coded(rows, rows.codes.rows, coded_layout::of(rows.format, options().hidden));
  checks.token_order("output", output, rows.codes.rows, options().hidden);
  check_apart("output", output, rows);
  decode_rows(checks.backend, decode_job{rows, rows_of(output)});
}

template <class Backend>
std::int64_t dispatch_engine<Backend>::arranged_bytes(const coded_rows& rows, scale_layout layout) const {
  return arrangement(rows, layout).bytes();
}

template <class Backend>
void dispatch_engine<Backend>::arrange_scales(const coded_rows& rows, scale_layout layout,
                                              vector_view<std::byte> output) {
  const view_checks<Backend> checks = state_->checks();
  const detail::lease held =
      checks.coded(rows, rows.codes.rows, coded_layout::of(rows.format, options().hidden));
  const arranged_scales order = arrangement(rows, layout);
  check_view(checks.backend, "output", output, order.bytes());
  checks.memory("output", bytes_of(as_row(output)));
  require(reinterpret_cast<std::uintptr_t>(output.data) % alignof(float) == 0,
          "output is not aligned to 4 bytes.");
  check_apart("output", as_row(output), rows);
  if (held) return detail::arrange_scales(checks.backend, rows, held->plan, held->rows, order, output.data);
  // In the caller's own matrix, rows that hold no token may be an earlier step's.
  const bool has_stale_rows =
      rows.origin.holds(rows.codes.data) && (options().sizing == sizing::fixed || !options().zero_spare_rows);
  if (has_stale_rows) state_->runner().queue().join_host_work();
  const plan_summary* const made =
      has_stale_rows ? state_->parts().memory.live_plan(rows.origin.plan) : nullptr;
  require(made != nullptr || !has_stale_rows,
          "the plan of these rows was let go, and only it knows which of them hold tokens.");
  detail::arrange_scales(checks.backend, rows, made, rows.origin.first, order, output.data);
}

template <class Backend>
void dispatch_engine<Backend>::check_pipeline(std::int64_t parts) {
  require(parts > 0, "there are no parts; there must be at least 1.");
  const std::int64_t free = state_->parts().memory.free_inboxes();
  require(free >= inboxes_for_parts, "inboxes is ", options().inboxes, " and ", free,
          " are free, but a pipeline needs ", inboxes_for_parts, ".");
}

template <class Backend>
void dispatch_engine<Backend>::check_token_rows(const char* name, const any_view& rows, std::int64_t tokens,
                                                std::int64_t width) {
  check_view(state_->checks().backend, name, rows, tokens, width);
  state_->checks().width(name, width, rows.element_bytes);
}

template <class Backend>
void dispatch_engine<Backend>::check_inbox_rows(const hmoe::plan& made, const char* name,
                                                const any_view& rows, std::int64_t width) {
  check_view(state_->checks().backend, name, rows, state_->checks().own(made).inbox_rows, width);
}

template <class Backend>
void dispatch_engine<Backend>::check_plan(const hmoe::plan& made) {
  state_->checks().own(made);
}

template <class Backend>
void dispatch_engine<Backend>::count_refusal() {
  state_->parts().ranks.peers().count_refusal();
}

template <class Backend>
void dispatch_engine<Backend>::keep_while_in_flight(std::span<const std::byte> memory,
                                                    std::shared_ptr<void> owner) {
  state_->keep_while_in_flight(memory, std::move(owner));
}

template <class Backend>
void dispatch_engine<Backend>::abort_call(const std::string& cause) {
  state_->idle_parts().ranks.peers().abort_call(cause);
}

template <class Backend>
const placement& dispatch_engine<Backend>::placement() const {
  return state_->parts().ledger.current_placement();
}

template <class Backend>
void dispatch_engine<Backend>::set_placement(const hmoe::placement& where) {
  detail::set_placement(state_->idle_parts(), where);
}

template <class Backend>
void dispatch_engine<Backend>::move_experts(const hmoe::placement& from, const any_view& from_rows,
                                            const hmoe::placement& to, const any_view& to_rows, bool summed) {
  const view_checks<Backend> checks = state_->checks();
  const auto checked = [&](const char* name, const hmoe::placement& where, const any_view& rows) {
    check_placement(checks.shape, "a placement", where);
    checks.token_order(name, rows, std::ssize(where.experts_of(rank())), to_rows.columns);
    return slot_rows{where, rows.bytes()};
  };
  state_->parts().ranks.peers().counting_refusal([&] {
    const slot_rows targets = checked("to_rows", to, to_rows);
    const slot_rows sources = checked("from_rows", from, from_rows);
    detail::move_experts(state_->idle_parts().ranks, state_->experts(), sources, targets,
                         summed ? std::optional(to_rows.type) : std::nullopt);
  });
}

template <class Backend>
int dispatch_engine<Backend>::rank() const {
  return state_->parts().ranks.rank();
}

template <class Backend>
const topology& dispatch_engine<Backend>::nodes() const {
  return state_->parts().ranks.nodes();
}

template <class Backend>
const dispatcher_options& dispatch_engine<Backend>::options() const {
  return state_->parts().shape.options;
}

template <class Backend>
const algorithm_choice& dispatch_engine<Backend>::chosen_algorithm() const {
  return state_->parts().routes.choice;
}

template <class Backend>
const std::string& dispatch_engine<Backend>::why_no_windows() const {
  state_->runner().queue().join_host_work();
  return state_->parts().memory.why_no_windows();
}

template <class Backend>
std::optional<error> dispatch_engine<Backend>::status() {
  state_->runner().queue().join_host_work();
  state_->parts().ranks.check_usable();
  const std::optional<error> unseen = state_->runner().take_unseen_refusal();
  return unseen ? unseen : state_->parts().errors.take_status();
}

template <class Backend>
void dispatch_engine<Backend>::synchronize() {
  rank_context<Backend>& ranks = state_->idle_parts().ranks;
  ranks.check_usable();
  ranks.wait_for_stream(ranks.backend());
  if (const std::optional<error> problem = status()) throw error(*problem);
}

template <class Backend>
dispatch_counters dispatch_engine<Backend>::counters() {
  dispatch_parts<Backend>& parts = state_->idle_parts();
  Backend& on = parts.ranks.backend();
  dispatch_counters all{.rows_received = std::vector<std::int64_t>(parts.shape.ranks),
                        .peers = parts.ranks.counters()};
  if (Backend::asynchronous && parts.ranks.peers().poisoned()) return all;
  choice_tally tally;
  parts.ranks.wait_for_stream(on);
  on.copy(&tally, &parts.ledger.words()->tally, sizeof tally);
  on.copy(all.rows_received.data(), parts.ledger.rows_received(),
          parts.shape.ranks * std::int64_t{sizeof(std::int64_t)});
  on.synchronize();
  all.choices = tally.choices;
  all.dropped = tally.dropped;
  return all;
}

}  // namespace hmoe::detail
