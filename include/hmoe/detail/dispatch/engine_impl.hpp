// Defines a dispatcher's calls.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <hmoe/detail/dispatch/call_builder.hpp>
#include <hmoe/detail/dispatch/engine.hpp>
#include <hmoe/detail/dispatch/scale_layouts.hpp>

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
  return state_->make_plan([&] { return read_routing(*state_, asked); });
}

template <class Backend>
void dispatch_engine<Backend>::refuse_plan(const std::string& cause) {
  state_->make_plan([&]() -> plan_input { throw error(errc::invalid_argument, cause); });
}

/// Moves a direct call's outcome into its result, or throws it.
inline void take_outcome(call_result& ended) {
  if (!ended.outcome) return;
  call_outcome outcome = std::exchange(*std::exchange(ended.outcome, nullptr), {});
  if (outcome.refusal) throw error(*outcome.refusal);
  if (!outcome.buffer) return;
  ended.made = std::move(outcome.made);
  ended.buffer = std::move(outcome.buffer);
}

template <class Backend>
template <class Builder>
call_result dispatch_engine<Backend>::run_call(Builder built, bool split) {
  call_result result = built.take_result();
  try {
    if (split)
      result.ticket = state_->submit(built.job());
    else
      state_->perform(built.job());
  } catch (...) {
    if (result.outcome) *result.outcome = {};
    throw;
  }
  if (!split) take_outcome(result);
  return result;
}

template <class Backend>
call_result dispatch_engine<Backend>::perform(const hmoe::plan& made, const row_call& asked) {
  return run_call(call_builder<Backend>(*state_, made, asked), false);
}

template <class Backend>
call_result dispatch_engine<Backend>::begin(const hmoe::plan& made, const row_call& asked) {
  return run_call(call_builder<Backend>(*state_, made, asked), true);
}

template <class Backend>
call_result dispatch_engine<Backend>::dispatch(dispatch_path path, const plan_call& routed,
                                               const row_call& asked, bool split) {
  const auto read_choices = [&] { return read_routing(*state_, routed); };
  return run_call(call_builder<Backend>(*state_, path, read_choices, asked), split);
}

template <class Backend>
void dispatch_engine<Backend>::refuse_dispatch(dispatch_path path, const std::string& cause,
                                               const row_call& asked) {
  if (path == dispatch_path::planned) return refuse_plan(cause);
  const auto refuse = [&]() -> plan_input { throw error(errc::invalid_argument, cause); };
  run_call(call_builder<Backend>(*state_, path, refuse, asked), false);
}

template <class Backend>
void dispatch_engine<Backend>::wait(call_result& begun) {
  state_->queue().wait(begun.ticket);
  take_outcome(begun);
}

template <class Backend>
void dispatch_engine<Backend>::wait_unseen(call_result begun) {
  state_->queue().wait(begun.ticket);
  if (!begun.outcome) return;
  if (!unseen_refusal_) unseen_refusal_ = begun.outcome->refusal;
  *begun.outcome = {};
}

template <class Backend>
call_result dispatch_engine<Backend>::lease(const hmoe::plan& made, std::int64_t width,
                                            std::int64_t element_bytes) {
  const plan_base& stored = state_->own(made);
  check_width(state_->shape(), "the lease", width, element_bytes);
  return {.made = made,
          .buffer = state_->take_inbox(&stored, &stored),
          .width = width,
          .row_bytes = width * element_bytes};
}

template <class Backend>
void dispatch_engine<Backend>::decode(const coded_rows& rows, const any_view& output) {
  Backend& on = state_->backend();
  detail::check_parts(on, rows, rows.codes.rows, coded_layout::of(rows.format, options().hidden));
  check_view(on, "output", output, rows.codes.rows, options().hidden);
  for (const any_view& part : {any_view(rows.codes), any_view(rows.scales), any_view(rows.row_scales)})
    check_apart("output", output, "rows", part);
  decode_rows(on, decode_job{rows, rows_of(output)});
}

template <class Backend>
std::int64_t dispatch_engine<Backend>::arranged_bytes(const coded_rows& rows, scale_layout layout) const {
  return arrangement(rows, layout).bytes();
}

template <class Backend>
void dispatch_engine<Backend>::arrange_scales(const coded_rows& rows, scale_layout layout,
                                              vector_view<std::byte> output) {
  Backend& on = state_->backend();
  detail::check_parts(on, rows, rows.codes.rows, coded_layout::of(rows.format, options().hidden));
  const arranged_scales order = arrangement(rows, layout);
  check_view(on, "output", output, order.bytes());
  require(reinterpret_cast<std::uintptr_t>(output.data) % alignof(float) == 0,
          "output is not aligned to 4 bytes.");
  for (const any_view& part : {any_view(rows.codes), any_view(rows.scales), any_view(rows.row_scales)})
    check_apart("output", as_row(output), "rows", part);
  detail::arrange_scales(on, rows, order, output.data);
}

template <class Backend>
void dispatch_engine<Backend>::check_parts(std::span<const hmoe::plan> parts, const char* name,
                                           const any_view& rows, std::int64_t width) {
  require(!parts.empty(), "there are no parts; there must be at least 1.");
  const std::int64_t free = state_->inboxes().free_count();
  require(free >= inboxes_for_parts, "inboxes is ", options().inboxes, " and ", free,
          " are free, but a pipeline needs ", inboxes_for_parts, ".");
  std::int64_t tokens = 0;
  for (const hmoe::plan& part : parts) tokens += state_->own(part).tokens;
  check_view(state_->backend(), name, rows, tokens, width);
  check_width(state_->shape(), name, width, rows.element_bytes);
}

template <class Backend>
void dispatch_engine<Backend>::check_inbox_rows(const hmoe::plan& made, const char* name,
                                                const any_view& rows, std::int64_t width) {
  check_view(state_->backend(), name, rows, made.inbox_rows(), width);
}

template <class Backend>
void dispatch_engine<Backend>::abort_call(const std::string& cause) {
  state_->ranks().peers().abort_call(cause);
}

template <class Backend>
const placement& dispatch_engine<Backend>::placement() const {
  return state_->plans().current_placement();
}

template <class Backend>
void dispatch_engine<Backend>::set_placement(const hmoe::placement& where) {
  state_->set_placement(where);
}

template <class Backend>
void dispatch_engine<Backend>::move_experts(const hmoe::placement& from, const any_view& from_rows,
                                            const hmoe::placement& to, const any_view& to_rows, bool summed) {
  const auto checked = [&](const char* name, const hmoe::placement& where, const any_view& rows) {
    state_->check_placement("a placement", where);
    check_view(state_->backend(), name, rows, std::ssize(where.experts_of(rank())), to_rows.columns);
    state_->check_memory(name, rows.bytes());
    return slot_rows{where, rows.bytes()};
  };
  state_->context().peers().counting_refusal([&] {
    const slot_rows targets = checked("to_rows", to, to_rows);
    state_->move_experts(checked("from_rows", from, from_rows), targets,
                         summed ? std::optional(to_rows.type) : std::nullopt);
  });
}

template <class Backend>
int dispatch_engine<Backend>::rank() const {
  return state_->context().rank();
}

template <class Backend>
int dispatch_engine<Backend>::size() const {
  return state_->context().size();
}

template <class Backend>
const topology& dispatch_engine<Backend>::nodes() const {
  return state_->context().nodes();
}

template <class Backend>
const dispatcher_options& dispatch_engine<Backend>::options() const {
  return state_->shape().options;
}

template <class Backend>
const algorithm_choice& dispatch_engine<Backend>::chosen_algorithm() const {
  return state_->shape().choice;
}

template <class Backend>
const std::string& dispatch_engine<Backend>::why_no_windows() const {
  return state_->why_no_windows();
}

template <class Backend>
std::optional<error> dispatch_engine<Backend>::status() {
  state_->queue().join_host_work();
  state_->context().check_usable();
  if (unseen_refusal_) return std::exchange(unseen_refusal_, std::nullopt);
  return state_->plans().errors().take_status();
}

template <class Backend>
void dispatch_engine<Backend>::synchronize() {
  state_->ranks().check_usable();
  state_->ranks().wait_for_stream(state_->backend());
  if (const std::optional<error> problem = status()) throw error(*problem);
}

template <class Backend>
dispatch_counters dispatch_engine<Backend>::counters() {
  rank_context<Backend>& ranks = state_->ranks();
  Backend& on = ranks.backend();
  dispatch_counters all{.rows_received = std::vector<std::int64_t>(size()), .peers = ranks.counters()};
  if (Backend::asynchronous && ranks.peers().poisoned()) return all;
  choice_tally tally;
  ranks.wait_for_stream(on);
  on.copy(&tally, state_->plans().state().tally, sizeof tally);
  on.copy(all.rows_received.data(), state_->plans().state().rows_received,
          size() * std::int64_t{sizeof(std::int64_t)});
  on.synchronize();
  all.choices = tally.choices;
  all.dropped = tally.dropped;
  return all;
}

}  // namespace hmoe::detail
