// The transport's own all-to-all, for baselines: MPI's collectives, or one group of NCCL sends and receives,
// which is what ncclAlltoAll issues.
#pragma once

#include <climits>
#include <cstdint>
#include <memory>
#include <numeric>
#include <span>
#include <vector>

#include "common/job.hpp"
#include "common/launch.hpp"
#include "common/watchdog.hpp"

namespace hmoe::bench {

template <class Executor>
class native_exchange {
  using backend_type = typename Executor::backend_type;

 public:
  native_exchange(const rank_context& context, const Executor& exec)
      : context_(context), exec_(exec), staging_(backend_type::host_memory()), equal_(context.size(), 1) {}

  void all_to_all(const void* send, void* receive, std::int64_t block_bytes) {
    all_to_all_v(send, equal_, receive, equal_, block_bytes);
  }

  /// Counts are in units of `unit_bytes`, by peer.
  void all_to_all_v(const void* send, std::span<const int> send_counts, void* receive,
                    std::span<const int> receive_counts, std::int64_t unit_bytes) {
    const sizes what{send_counts, receive_counts, unit_bytes};
    std::visit(
        [&](auto* world) {
          run(*world, static_cast<const std::byte*>(send), static_cast<std::byte*>(receive), what);
        },
        context_.transport());
  }

  /// Waits for the executor, with the deadline.
  void synchronize() const {
    await([&] { return backend_of(exec_).idle(); });
  }

 private:
  struct sizes {
    std::span<const int> sent;
    std::span<const int> received;
    std::int64_t unit;
  };

  template <class Transport>
  void run(Transport& world, const std::byte* send, std::byte* receive, const sizes& what) {
    if constexpr (backend_type::is_host) {
      on_host(world, send, receive, what);
    } else if constexpr (requires { world.enqueue({}, nullptr); }) {
      world.enqueue(list(send, receive, what, [&](auto... copy) { backend_of(exec_).copy(copy...); }),
                    exec_.stream());
      await([&] { return world.test(); });
    } else if (world.features().device_memory) {
      backend_of(exec_).synchronize();
      on_host(world, send, receive, what);
    } else {
      detail::scratch_frame frame(staging_);
      const auto outbound = frame.take<std::byte>(
          std::accumulate(what.sent.begin(), what.sent.end(), std::int64_t{0}) * what.unit);
      const auto inbound = frame.take<std::byte>(
          std::accumulate(what.received.begin(), what.received.end(), std::int64_t{0}) * what.unit);
      backend_of(exec_).copy(outbound.data, send, outbound.size);
      backend_of(exec_).synchronize();
      on_host(world, outbound.data, inbound.data, what);
      backend_of(exec_).copy(receive, inbound.data, inbound.size);
    }
  }

  template <class Transport>
  void on_host(Transport& world, const std::byte* send, std::byte* receive, const sizes& what) {
    world.start(list(send, receive, what, detail::host_backend::copy));
    await([&] { return world.test(); });
  }

#if HMOE_WITH_MPI
  void on_host(mpi_transport& /*world*/, const std::byte* send, std::byte* receive, const sizes& what) {
    if (what.unit > INT_MAX) refuse("MPI's own collectives take at most ", INT_MAX, " bytes per pair.");
    const int unit = static_cast<int>(what.unit);
    // MPI_Ialltoall could be polled, but it is not the algorithm that people compare with.
    if (!watchdog_) {
      watchdog_ = std::make_unique<watchdog>(
          detail::time_span(context_.settings().timeout),
          [rank = context_.rank(), late = timed_out()] { exit_blocked_rank(rank, late); });
    }
    if (what.sent.data() == equal_.data()) {
      watchdog_->guard([&] { MPI_Alltoall(send, unit, MPI_BYTE, receive, unit, MPI_BYTE, MPI_COMM_WORLD); });
      return;
    }
    send_starts_.resize(equal_.size());
    receive_starts_.resize(equal_.size());
    std::exclusive_scan(what.sent.begin(), what.sent.end(), send_starts_.begin(), 0);
    std::exclusive_scan(what.received.begin(), what.received.end(), receive_starts_.begin(), 0);
    MPI_Datatype row = MPI_DATATYPE_NULL;
    MPI_Type_contiguous(unit, MPI_BYTE, &row);
    MPI_Type_commit(&row);
    watchdog_->guard([&] {
      MPI_Alltoallv(send, what.sent.data(), send_starts_.data(), row, receive, what.received.data(),
                    receive_starts_.data(), row, MPI_COMM_WORLD);
    });
    MPI_Type_free(&row);
  }
#endif

  template <class Copy>
  batch list(const std::byte* send, std::byte* receive, const sizes& what, const Copy& copy) {
    messages_.clear();
    for (int peer = 0; peer < context_.size(); ++peer) {
      if (peer == context_.rank()) {
        copy(receive, send, what.sent[peer] * what.unit);
      } else {
        messages_.send(peer, send, what.sent[peer] * what.unit);
        messages_.receive(peer, receive, what.received[peer] * what.unit);
      }
      send += what.sent[peer] * what.unit;
      receive += what.received[peer] * what.unit;
    }
    return {messages_.sends, messages_.receives};
  }

  template <class Done>
  void await(const Done& done) const {
    const detail::time_span timeout(context_.settings().timeout);
    for (detail::wait_clock waited(timeout); !done(); std::this_thread::yield()) {
      if (waited.expired()) throw timed_out();
    }
  }

  error timed_out() const {
    return {errc::timeout, detail::text("rank ", context_.rank(), " waited ", context_.settings().timeout,
                                        " s in the native all-to-all.")};
  }

  const rank_context& context_;
  Executor exec_;
  detail::scratch_stack staging_;
  std::vector<int> equal_;
  std::vector<int> send_starts_;
  std::vector<int> receive_starts_;
  detail::message_list messages_;
  std::unique_ptr<watchdog> watchdog_;
};

}  // namespace hmoe::bench
