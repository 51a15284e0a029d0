// Runs checked calls, at once or on the queue of split calls, and hands over their outcomes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include <hmoe/detail/dispatch/move/transfer.hpp>

namespace hmoe::detail {

template <class Backend>
class call_runner {
 public:
  explicit call_runner(dispatch_parts<Backend>& parts)
      : parts_(parts), queue_(parts, parts.shape.options.max_multiprocessors) {}

  typename Backend::async_queue& queue() { return queue_; }

  /// One that no call holds. It allocates when more calls are in flight than ever before.
  std::shared_ptr<call_outcome> free_outcome() {
    const auto found = std::ranges::find(outcomes_, 1, &std::shared_ptr<call_outcome>::use_count);
    const std::shared_ptr<call_outcome> outcome =
        found != outcomes_.end() ? *found : outcomes_.emplace_back(std::make_shared<call_outcome>());
    *outcome = {};
    return outcome;
  }

  /// `result` has the job's outcome.
  call_result run(const transfer<Backend>& job, call_result result, bool split) {
    try {
      if (!split || parts_.ranks.peers().in_flight()->poisoned) {
        // Whether an earlier split call fails before or after this one begins must not change the error.
        if (split) queue_.report_failure();
        queue_.join();
        parts_.ranks.check_usable();
      }
      if (parts_.ranks.backend().capturing())
        parts_.ranks.peers().counting_refusal([&] { prepare_capture(job); });
      if (split)
        result.ticket = queue_.submit(job);
      else
        job.perform(parts_, parts_.ranks.backend(), job);
    } catch (...) {
      *result.outcome = {};
      throw;
    }
    if (!split) take_outcome(result);
    return result;
  }

  void wait(call_result& begun) {
    queue_.wait(begun.ticket);
    take_outcome(begun);
  }

  /// As `wait`, where nobody can catch a refusal.
  void wait_unseen(const call_result& begun) {
    queue_.wait(begun.ticket);
    if (!unseen_refusal_) unseen_refusal_ = begun.outcome->refusal;
    *begun.outcome = {};
  }
  std::optional<error> take_unseen_refusal() { return std::exchange(unseen_refusal_, std::nullopt); }

 private:
  /// Moves a call's outcome into its result, or throws it.
  static void take_outcome(call_result& ended) {
    call_outcome outcome = std::exchange(*std::exchange(ended.outcome, nullptr), {});
    if (outcome.refusal) throw error(*outcome.refusal);
    if (ended.makes_plan) ended.made = std::move(outcome.made);
    if (outcome.buffer) ended.buffer = std::move(outcome.buffer);
  }

  void prepare_capture(const transfer<Backend>& job) {
    const char* const name = name_of(job.what);
    const bool shared = job.path == dispatch_path::shared;
    bool windows = parts_.memory.windows();
    if (job.plan != nullptr) {
      windows = job.plan->layout.in_node != hop_kind::messages;
    } else {
      require(
          !parts_.shape.exact(), name,
          " cannot be captured in a graph with sizing::exact, which reads counts back; use sizing::fixed.");
      if (job.path != dispatch_path::planned && parts_.shape.ranks > 1) {
        require(
            parts_.memory.decoding_windows(job.path).has_value(), name,
            " allocates its buffers when it is first called; call it once before capturing it in a graph.");
        windows = *parts_.memory.decoding_windows(job.path);
      }
    }
    const bool crosses = parts_.shape.ranks > 1 && (!windows || parts_.routes.roles.nodes > 1);
    parts_.ranks.check_capture(parts_.ranks.backend(), name, crosses && !(shared && job.plan == nullptr));
    parts_.memory.keep_for_graph();
    if (job.plan != nullptr) job.plan->captured = true;
  }

  dispatch_parts<Backend>& parts_;
  std::vector<std::shared_ptr<call_outcome>> outcomes_;
  std::optional<error> unseen_refusal_;
  typename Backend::async_queue queue_;
};

}  // namespace hmoe::detail
