/// @file
/// Keeps a server running while ranks stall, die and come back.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include <hmoe/core/transport.hpp>
#include <hmoe/core/view.hpp>
#include <hmoe/detail/recovery/recovery_loop.hpp>
#include <hmoe/dispatch/placement.hpp>

namespace hmoe {

/// Options of `run_with_recovery`. All ranks must give the same values.
struct recovery_options {
  /// The longest timeout of the server's objects and of connecting the members; 30 s by default.
  std::chrono::duration<double> timeout = detail::default_timeout;
};

/// What the ranks of a server carry from one attempt to the next. It is valid only inside
/// `run_with_recovery`.
class job_state {
 public:
  /// @private
  explicit job_state(detail::recovery_state& state) : state_(state) {}

  /// Local. The ranks of the job that are serving now.
  const member_list& members() const { return state_.members(); }

  /// Local; allocates. The job's other ranks, as `topology_without` takes them.
  std::vector<int> lost() const { return state_.lost(); }

  /// Local. What ended this rank's previous attempt, if it had one.
  const std::optional<error>& failure() const { return state_.failure(); }

  /// Local. The step to go on from: 0 at first, and after a failure the earliest that a survivor had begun.
  std::int64_t step() const { return state_.step(); }

  /// Local, and does not block. Call it before each step, and now and then while idle. If a rank wants to
  /// join, it throws `errc::poisoned`, which ends the attempt on all members, so let that pass.
  void begin_step(std::int64_t step) { state_.begin_step(step); }

  /// Local. Whether the job has set a placement for the layer.
  bool has_placement(int layer = 0) const { return state_.has_placement(layer); }

  /// Local; allocates. The layer's table on the present members. Survivors keep their slots, and a rank that
  /// has joined has none. It throws `errc::invalid_argument`, naming the experts, if some have no replica
  /// left.
  hmoe::placement placement(int layer = 0) const { return state_.table(layer); }

  /// Collective and blocking: `moe.set_placement(table)`, so that it survives a failure. Call it once this
  /// rank has the weights for `table`, and keep the old ones. `adopt()` is called when all ranks change over,
  /// which is now, or before the next attempt, or never. It should put the new weights in place of the old.
  template <class Dispatcher>
  void set_placement(Dispatcher& moe, const hmoe::placement& table, std::function<void()> adopt,
                     int layer = 0) {
    state_.set_placement(layer, table, std::move(adopt), [&] { moe.set_placement(table); });
  }

  /// Collective and blocking, on the host. It moves `weights`, which have a row of `width` for each slot, to
  /// suit `table`, and then does as `set_placement`. So `weights` must outlive `run_with_recovery`. After a
  /// failure it has its old values, in memory that no late message can reach.
  template <class Dispatcher, class U>
  void move_experts(Dispatcher& moe, const hmoe::placement& table, std::vector<U>& weights,
                    std::int64_t width, int layer = 0) {
    const std::int64_t slots = std::ssize(table.experts_of(moe.rank()));
    const auto moved = std::make_shared<std::vector<U>>(slots * width);
    try {
      moe.move_experts(
          moe.placement(),
          matrix_view{weights.data(), std::ssize(weights) / std::max<std::int64_t>(width, 1), width}, table,
          matrix_view{moved->data(), slots, width});
    } catch (const error&) {
      const auto sent = std::make_shared<std::vector<U>>(std::exchange(weights, std::vector(weights)));
      for (const auto& rows : {sent, moved})
        engine_of(moe).keep_while_in_flight(std::as_bytes(std::span(*rows)), rows);
      throw;
    }
    set_placement(moe, table, [&weights, moved] { weights = std::move(*moved); }, layer);
  }

 private:
  detail::recovery_state& state_;
};

/// Collective over `job`, and blocking. Calls `serve(world, state)`, and again after each failure, until it
/// has returned on all members. `world` is a new transport from `connect(members)`, and `state` a
/// `job_state`. Make every object that uses `world` inside `serve`. `job` carries only notices meanwhile, and
/// needs `notify`.
///
/// After a stall the members are the same, and after a loss they are fewer. A rank that was left out, or a
/// process that has replaced one, joins at the members' next `begin_step`. It gives the ranks that were not
/// members at the end.
///
/// It recovers from a timeout, from calls out of order and from a peer's failure. Any other exception, and a
/// third failure in a row at one step with the same members, passes on, and the others go on without this
/// rank.
template <transport Job, class Connect, class Serve>
std::vector<int> run_with_recovery(Job& job, const recovery_options& options, const Connect& connect,
                                   const Serve& serve) {
  const auto loop = detail::make_recovery_loop(detail::erase(job), options.timeout);
  job_state state(*loop);
  loop->run([&] {
    auto world = connect(state.members());
    loop->serve_on(detail::erase(world), [&] { serve(world, state); });
  });
  return state.lost();
}

/// As above, for a transport that is made as `Job(job, members)`, such as that of MPI or of threads.
template <transport Job, class Serve>
std::vector<int> run_with_recovery(Job& job, const recovery_options& options, const Serve& serve) {
  return run_with_recovery(
      job, options, [&](const member_list& members) { return Job(job, members); }, serve);
}

}  // namespace hmoe

#ifndef HMOE_COMPILED
#include <hmoe/detail/recovery/recovery_loop_impl.hpp>
#endif
