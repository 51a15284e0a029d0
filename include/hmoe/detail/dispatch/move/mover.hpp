// A whole call along a plan that has been made.
#pragma once

#include <hmoe/detail/dispatch/move/return.hpp>

namespace hmoe::detail {

/// A program with no backward pass compiles nothing for the weights' gradient.
template <class Backend, bool Backward = false>
void move_along_plan(dispatch_parts<Backend>& parts, Backend& on, const transfer<Backend>& job) {
  collective_or_throw_with_nan(parts.ranks, on, job.identity(), job.outputs(), [&] {
    if (job.way == motion::outward) outward_mover(parts, on, job).send();
    if (job.way == motion::back) return_mover(parts, on, job).sum_rows();
    if constexpr (Backward) {
      if (job.wants_weights_gradient) return_mover(parts, on, job).fetch_values();
    }
    if (job.outcome->refusal) fill_before_throw(on, job.outputs());
  });
}

}  // namespace hmoe::detail
