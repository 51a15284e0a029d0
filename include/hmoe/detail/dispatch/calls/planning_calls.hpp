// The collective calls that make a plan, and which planner each takes.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include <hmoe/detail/dispatch/move/mover.hpp>
#include <hmoe/detail/dispatch/plan/carried/shared_planner.hpp>
#include <hmoe/detail/dispatch/plan/counted/planner.hpp>

namespace hmoe::detail {

template <class Backend, class Body>
void planning_call(dispatch_parts<Backend>& parts, Backend& on, const transfer<Backend>& job,
                   const Body& body) {
  collective_or_throw_with_nan(parts.ranks, on, job.identity(), job.outputs(), [&] {
    if constexpr (!Backend::freeing_waits) parts.memory.release_outgrown();
    body();
  });
}

template <class Backend>
void make_plan(dispatch_parts<Backend>& parts, Backend& on, const transfer<Backend>& job) {
  planning_call(parts, on, job, [&] {
    if (const auto made = counted_planner<Backend>::make(parts, on, job)) job.outcome->made = plan(made);
  });
}

/// A path's first call makes the fixed room in which it needs no counting. Gives whether that has windows, or
/// nothing if the call is refused on all ranks.
template <class Backend>
std::optional<bool> provide_for_decoding(dispatch_parts<Backend>& parts, Backend& on,
                                         const transfer<Backend>& job) {
  buffers<Backend>& memory = parts.memory;
  std::optional<bool>& windows = memory.decoding_windows(job.path);
  if (windows) return windows;
  parts.ranks.wait_for_stream(on);
  // With fixed sizes nothing grows later, so a fall-back to messages must provide for `plan` too.
  const std::optional<error> failure = memory.provide([&] {
    return memory.bounds()
        .for_decoding(job.path, memory.windows())
        .with(memory.bounds().at_first(memory.windows()));
  });
  if (!failure) return windows = memory.windows();
  job.outcome->refusal = error(failure->code(),
                               text("there is no room for the buffers of ", name_of(job.what), ": ",
                                    cause_of(*failure), " Nothing has moved."),
                               failure->native_code());
  return std::nullopt;
}

template <class Backend>
void count_and_dispatch(dispatch_parts<Backend>& parts, Backend& on, transfer<Backend> job) {
  const std::shared_ptr<plan_storage> made = counted_planner<Backend>::make(parts, on, job);
  if (!made) return;
  parts.memory.enlarge(job.outcome->buffer, made->inbox_rows);
  job.deliver(made);
  outward_mover(parts, on, job).send();
}

/// The carried planner, unless some rank's step is too large for it. A lone rank has nobody to ask, and just
/// counts.
template <class Backend>
void dispatch_own_tokens(dispatch_parts<Backend>& parts, Backend& on, const transfer<Backend>& job) {
  planning_call(parts, on, job, [&] {
    if (parts.shape.ranks > 1) {
      const std::optional<bool> windows = provide_for_decoding(parts, on, job);
      if (!windows || carried_planner(parts, on, job, *windows).dispatch()) return;
    }
    count_and_dispatch(parts, on, job);
  });
}

/// This sends nothing, so a rank that refuses its batch goes on to the call in which the others bring rows
/// back.
template <class Backend>
void dispatch_shared_tokens(dispatch_parts<Backend>& parts, Backend& on, const transfer<Backend>& asked) {
  transfer<Backend> job = asked;
  std::optional<bool> windows;
  planning_call(parts, on, job, [&] {
    if (parts.shape.ranks == 1) return count_and_dispatch(parts, on, job);
    if (!(windows = provide_for_decoding(parts, on, job))) return;
    hold_tokens(parts, job, job.choices.tokens * parts.routes.roles.hop_count);
    dispatch_shared_batch(parts, on, job, *windows);
  });
  if (!windows || !job.outcome->refusal) return;
  const transfer<Backend> nothing{.what = operation::combine,
                                  .way = motion::back,
                                  .path = job.path,
                                  .plan = &static_cast<const plan_storage&>(summary_of(job.outcome->made)),
                                  .outcome = job.outcome,
                                  .tokens = {.width = 1}};
  const std::string cause = cause_of(*job.outcome->refusal);
  try {
    move_along_plan(parts, on, nothing);
  } catch (const error& failure) {
    if (!parts.ranks.peers().poisoned()) throw;
    throw error(failure.code(), text(cause_of(failure), " This rank had refused its shared batch: ", cause),
                failure.native_code(), failure.suspects());
  }
}

}  // namespace hmoe::detail
