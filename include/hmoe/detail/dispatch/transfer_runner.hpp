// Hands each transfer to the path that it belongs to. The caller's thread and the queue of split calls share
// it.
#pragma once

#include <hmoe/detail/dispatch/direct/planner.hpp>
#include <hmoe/detail/dispatch/row_mover.hpp>

namespace hmoe::detail {

template <class Backend>
class transfer_runner {
 public:
  transfer_runner(rank_context<Backend>& ranks, const dispatch_shape& shape, element_type type,
                  const buffers<Backend>& memory, planner<Backend>& plans)
      : planned_mover_(ranks, memory),
        inboxes_(ranks, shape, memory),
        direct_mover_(ranks, shape, plans.errors()),
        direct_planner_(ranks, shape, type, plans, inboxes_, direct_mover_) {}

  /// A whole collective call.
  void perform(Backend& on, const transfer& job) {
    if (job.plan == nullptr)
      direct_planner_.dispatch(on, job);
    else if (job.path == dispatch_path::planned)
      planned_mover_.perform(on, job);
    else
      direct_mover_.perform(on, job);
  }

  direct_inboxes<Backend>& inboxes() { return inboxes_; }
  direct_planner<Backend>& direct() { return direct_planner_; }

 private:
  row_mover<Backend> planned_mover_;
  direct_inboxes<Backend> inboxes_;
  direct_mover<Backend> direct_mover_;
  direct_planner<Backend> direct_planner_;
};

}  // namespace hmoe::detail
