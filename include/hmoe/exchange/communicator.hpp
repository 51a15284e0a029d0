/// @file
/// All-to-all exchanges of an executor's memory, flat or hierarchical.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include <hmoe/core/executor.hpp>
#include <hmoe/core/transport.hpp>
#include <hmoe/core/view.hpp>
#include <hmoe/detail/all_to_all/engine.hpp>
#include <hmoe/exchange/options.hpp>

namespace hmoe {

/// Collective operations among the ranks of a transport. All ranks make the same calls in the same order,
/// from one thread at a time. A call first waits for split calls on the same transport. Views are in the
/// executor's memory, and calls are ordered on its stream. Memory for relaying grows with use, and is reused.
///
/// A call that only some ranks refuse counts as made, so their next call fails on all ranks with
/// `out_of_order`. After that, a timeout or a backend failure, the object is poisoned. No peer then returns
/// with wrong data, but MPI cannot stop a message that has begun, so keep the views of the failed call alive.
/// A call that fails on a GPU fills its output with all-ones bytes, which are NaN. Every call on a moved-from
/// object throws `invalid_argument`.
template <hmoe::executor Executor>
class communicator {
  using engine_type = detail::exchange_engine<typename Executor::backend_type>;

 public:
  /// Collective and blocking. The transport must outlive every call on the communicator.
  template <hmoe::transport Transport>
  communicator(const Executor& exec, Transport& world, const exchange_options& options = {})
      : executor_(exec),
        engine_(std::make_unique<engine_type>(share_backend(exec), detail::erase(world), options)) {}

  /// Local. The executor that it was made with.
  const Executor& executor() const {
    engine();
    return executor_;
  }

  /// Local. This rank's number, from 0.
  int rank() const { return engine().rank(); }

  /// Local. The number of ranks.
  int size() const { return engine().size(); }

  /// Local. The node of each rank, as it was given or discovered.
  const hmoe::topology& topology() const { return engine().nodes(); }

  /// Sends the r-th of `size()` equal blocks to rank r, which puts it at this rank's place in `receive`. The
  /// two views have the same size, and must not overlap.
  template <class In, class T>
    requires detail::copyable_as<In, T>
  void all_to_all(vector_view<In> send, vector_view<T> receive) {
    engine().all_to_all(detail::as_row(send), detail::as_row(receive));
  }

  /// Sends `send_counts[r]` consecutive elements to rank r. Arrivals fill the start of `receive` in rank
  /// order, and their counts are written to `receive_counts`. Both counts are on the host, so the call cannot
  /// be captured. Bad arguments on one rank fail all; too small a `receive` fails only its own. Neither
  /// poisons the object.
  template <class In, class T>
    requires detail::copyable_as<In, T>
  void all_to_all_v(vector_view<In> send, std::span<const std::int64_t> send_counts, vector_view<T> receive,
                    std::span<std::int64_t> receive_counts) {
    engine().all_to_all_v(detail::as_row(send), send_counts, detail::as_row(receive), receive_counts);
  }

  /// Gives every rank all ranks' `mine`, which are of equal size, in rank order.
  template <class In, class T>
    requires detail::copyable_as<In, T>
  void all_gather(vector_view<In> mine, vector_view<T> all) {
    engine().all_gather(detail::as_row(mine), detail::as_row(all));
  }

  /// Blocks until this rank's stream is idle and every rank has made this call.
  void barrier() { engine().barrier(); }

  /// Local. Blocks, with the deadline, until the stream is idle; throws if an earlier call failed on the GPU.
  void synchronize() { engine().synchronize(); }

  /// Measures the links, uses the result from now on, and returns it, the same on every rank. Blocking.
  link_costs calibrate() { return engine().calibrate(); }

  /// Local. Why ranks of a node use messages rather than each other's memory; empty if they do not.
  const std::string& why_no_windows() const { return engine().why_no_windows(); }

  /// Local; allocates. What has passed between this rank and each rank since construction.
  std::vector<peer_counters> counters() const { return engine().counters(); }

  /// @private
  friend void count_refusal(communicator& self) {
    if (self.engine_) self.engine_->count_refusal();
  }

 private:
  engine_type& engine() const {
    detail::require(engine_ != nullptr, "this communicator was moved from.");
    return *engine_;
  }

  Executor executor_;
  std::unique_ptr<engine_type> engine_;
};

/// Collective and blocking. Throws the same error on every rank if they disagree on the options.
template <executor Executor, transport Transport>
communicator<Executor> make_communicator(const Executor& exec, Transport& world,
                                         const exchange_options& options = {}) {
  return {exec, world, options};
}

}  // namespace hmoe

#ifndef HMOE_COMPILED
#include <hmoe/detail/host/exchange_backend.hpp>
#endif
