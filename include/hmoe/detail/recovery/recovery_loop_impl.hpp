// Runs a server again after each failure, on the ranks that are left and from the step that they agree on.
#pragma once

#include <algorithm>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include <hmoe/detail/comm/callers_memory.hpp>
#include <hmoe/detail/comm/member_election.hpp>
#include <hmoe/detail/recovery/held_slots.hpp>
#include <hmoe/detail/recovery/recovery_loop.hpp>

namespace hmoe::detail {

class recovery_loop final : public recovery_state {
 public:
  recovery_loop(std::unique_ptr<any_transport> job, time_span timeout)
      : job_rank_(job->rank()), timeout_(timeout), election_(std::move(job), timeout) {}

  const member_list& members() const override { return members_; }
  std::vector<int> lost() const override { return election_.outsiders(); }
  const std::optional<error>& failure() const override { return failure_; }
  std::int64_t step() const override { return step_; }
  bool has_placement(int layer) const override { return slots_.has_table(layer); }

  placement table(int layer) const override {
    try {
      return slots_.table(layer);
    } catch (const error& refusal) {
      if (lost().empty() || !has_placement(layer)) throw;
      throw error(refusal.code(), text("the job has lost ", name_ranks(lost()), ", and ", cause_of(refusal)),
                  0, lost());
    }
  }

  void begin_step(std::int64_t step) override {
    step_ = step;
    ++steps_begun_;
    if (!election_.is_wanted()) return;
    const char* const cause = "another rank of the job asks to agree on the members again.";
    peers_->abort_call(cause);
    throw error(errc::poisoned, cause);
  }

  void set_placement(int layer, const placement& next, std::function<void()> adopt,
                     const std::function<void()>& set_on_dispatcher) override {
    require(next.ranks() == peers_->size(), "the placement has ", next.ranks(), " ranks, but the job has ",
            peers_->size(), " members.");
    slots_.prepare(layer, next, std::move(adopt));
    try {
      set_on_dispatcher();
    } catch (...) {
      // After a failure, another rank may have got through.
      if (!peers_->poisoned()) slots_.cancel();
      throw;
    }
    slots_.commit();
  }

  void run(const std::function<void()>& attempt) override {
    try {
      while (election_.elect(std::exchange(silent_, {}))) {
        if (std::exchange(members_, election_.members()).ranks != members_.ranks) failures_in_a_row_ = 0;
        if (failures_in_a_row_ >= most_failures_in_a_row) throw error(*failure_);
        if (succeeds(attempt)) return election_.announce_job_done();
      }
    } catch (...) {
      leave();
      throw;
    }
  }

  void serve_on(std::unique_ptr<any_transport> world, const std::function<void()>& serve) override {
    require(world->size() == std::ssize(members_.ranks) && members_.ranks.at(world->rank()) == job_rank_,
            "the new transport is rank ", world->rank(), " of ", world->size(),
            ", which is not this rank's place among the members.");
    checked_transport peers(std::move(world), timeout_);
    peers.order().outlives_ranks = true;
    peers_ = &peers;
    bool all_came = false;
    try {
      const bool all_finished = resume(peers);
      all_came = true;
      if (!all_finished) {
        finished_ = false;
        serve();
        finished_ = true;
      }
      // Whoever passes it knows that no rank will need to repeat a step.
      peers.join();
      peers.begin({.what = operation::barrier});
      message_barrier(peers).pass();
    } catch (const std::exception& failure) {
      peers.abort_call(cause_of(failure));
      // A rank that never came may only have missed the list.
      if (all_came) note_silent_ranks(peers.order());
      throw;
    } catch (...) {
      peers.abort_call("an exception of unknown type.");
      throw;
    }
  }

 private:
  /// With the same members and at the same step. Such a failure would come for ever.
  static constexpr int most_failures_in_a_row = 3;
  /// In timeouts. A server that has run for so long has recovered, even if it was idle.
  static constexpr int healthy_run = 10;

  struct progress {
    std::int64_t step;
    std::int64_t version;
    std::int32_t counts;  // not for a process that is new, or that was left out
    std::int32_t finished;
  };

  /// A rank whose own GPU, memory or code has failed would only fail again.
  static bool is_recoverable(const error& failure) {
    const errc code = failure.code();
    return code == errc::timeout || code == errc::out_of_order || code == errc::poisoned ||
           (code == errc::backend && !failure.suspects().empty());
  }

  bool succeeds(const std::function<void()>& attempt) {
    if (election_.take_left_out()) {
      counts_ = false;
      slots_.forget_all();
    }
    const stopwatch watch;
    steps_begun_ = 0;
    try {
      attempt();
      return true;
    } catch (const error& failure) {
      if (!is_recoverable(failure)) throw;
      failure_ = failure;
    }
    // An idle server begins the same step again and again.
    const bool stalled_later = failure_->code() == errc::timeout && steps_begun_ > 1;
    const bool progressed = std::exchange(failed_step_, step_) != step_ || stalled_later ||
                            watch.elapsed() > healthy_run * timeout_;
    failures_in_a_row_ = progressed ? 1 : failures_in_a_row_ + 1;
    return false;
  }

  /// Collective. Some ranks may have finished the step, or the change of placement, that others failed in.
  /// Gives whether all had finished serving.
  bool resume(checked_transport& peers) {
    peers.adopt({}, members_.key, 0);
    std::vector<progress> all =
        gather(peers, progress{step_, slots_.version(), counts_ ? 1 : 0, finished_ ? 1 : 0});
    std::erase_if(all, [](const progress& one) { return one.counts == 0; });
    if (all.empty()) all.push_back({});
    step_ = std::ranges::min(all, {}, &progress::step).step;
    slots_.share(peers, std::ranges::max(all, {}, &progress::version).version);
    counts_ = true;
    return finished_ = std::ranges::min(all, {}, &progress::finished).finished != 0;
  }

  void note_silent_ranks(const call_order& order) {
    if (!order.suspects_were_silent()) return;
    for (const int rank : order.suspects()) silent_.push_back(members_.ranks[rank]);
  }

  void leave() noexcept {
    try {
      election_.announce_leaving();
    } catch (...) {  // NOLINT(bugprone-empty-catch): the others still have their deadline
    }
  }

  int job_rank_;
  time_span timeout_;
  member_election election_;
  member_list members_;
  checked_transport* peers_ = nullptr;  // while serving
  held_slots slots_;
  std::int64_t step_ = 0;
  bool counts_ = false;
  bool finished_ = false;
  std::vector<int> silent_;
  std::optional<error> failure_;
  std::int64_t steps_begun_ = 0;  // in this attempt
  std::int64_t failed_step_ = 0;
  int failures_in_a_row_ = 0;
};

HMOE_DETAIL_INLINE std::unique_ptr<recovery_state> make_recovery_loop(std::unique_ptr<any_transport> job,
                                                                      time_span timeout) {
  check_timeout(timeout);
  return std::make_unique<recovery_loop>(std::move(job), timeout);
}

}  // namespace hmoe::detail
