// A call that fails leaves NaN in its outputs, never an earlier step's values or a part of its own.
#pragma once

#include <cstdint>

#include <hmoe/detail/comm/rank_context.hpp>
#include <hmoe/detail/core/nan_fill.hpp>
#include <hmoe/detail/core/steps.hpp>

namespace hmoe::detail {

/// Puts NaN in the outputs of a call that is about to throw.
template <class Backend>
void fill_before_throw(Backend& on, const call_outputs& outputs) {
  constexpr std::int64_t workers = Backend::small_step_size;
  run(on, each(workers, fill_with_nan{outputs.after_throw(), workers, true, nullptr, nullptr}));
}

/// The step that ends a call: NaN in `outputs` if the GPU has halted; in their rows alone if `*inbox_failed`
/// is set. It nearly always does nothing, so it is small.
template <class Backend>
each_step<fill_with_nan> nan_if_failed(rank_context<Backend>& ranks, const call_outputs& outputs,
                                       const std::int32_t* inbox_failed) {
  constexpr std::int64_t workers = Backend::small_step_size;
  const std::int32_t* const halted = ranks.halted();
  return each(halted != nullptr || inbox_failed != nullptr ? workers : 0,
              fill_with_nan{outputs, workers, false, halted, inbox_failed});
}

/// `rank_context::collective`, and NaN in `outputs` if it throws. The body deals with a halt of the GPU.
template <class Backend, class Body>
void collective_or_throw_with_nan(rank_context<Backend>& ranks, Backend& on, const call& which,
                                  const call_outputs& outputs, const Body& body) {
  try {
    ranks.collective(on, which, body);
  } catch (...) {
    try {
      fill_before_throw(on, outputs);
      ranks.io().note_work(on);
    } catch (const error&) {  // NOLINT(bugprone-empty-catch): the first failure is the one to report
    }
    throw;
  }
}

/// As above, followed by `nan_if_failed`.
template <class Backend, class Body>
void collective_or_nan(rank_context<Backend>& ranks, Backend& on, const call& which,
                       const call_outputs& outputs, const std::int32_t* inbox_failed, const Body& body) {
  collective_or_throw_with_nan(ranks, on, which, outputs, [&] {
    body();
    run(on, nan_if_failed(ranks, outputs, inbox_failed));
  });
}

}  // namespace hmoe::detail
