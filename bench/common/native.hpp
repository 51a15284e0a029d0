// The transport's own all-to-all, for baselines: MPI's collectives, or one group of NCCL sends and receives,
// which is what ncclAlltoAll issues.
#pragma once

#include <climits>
#include <cstdint>
#include <memory>
#include <numeric>
#include <span>
#include <vector>

#include "common/buffer.hpp"
#include "common/job.hpp"
#include "common/launch.hpp"
#include "common/watchdog.hpp"

namespace hmoe::bench {

template <class Executor>
class native_exchange {
 public:
  native_exchange(const rank_context& context, const Executor& exec)
      : context_(context), exec_(exec), equal_(context.size(), 1) {}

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
    await([&] { return is_idle(exec_); });
  }

 private:
  struct sizes {
    std::span<const int> sent;
    std::span<const int> received;
    std::int64_t unit;
  };

  template <class Transport>
  void run(Transport& world, const std::byte* send, std::byte* receive, const sizes& what) {
    if constexpr (runs_on_host<Executor>) {
      on_host(world, send, receive, what);
    } else if constexpr (requires { world.enqueue({}, nullptr); }) {
      world.enqueue(list(exec_, send, receive, what), exec_.stream());
      await([&] { return world.test(); });
    } else if (world.features().device_memory) {
      wait_for(exec_);
      on_host(world, send, receive, what);
    } else {
      const auto total = [&](std::span<const int> counts) {
        return std::accumulate(counts.begin(), counts.end(), std::int64_t{0}) * what.unit;
      };
      const vector_view<std::byte> outbound = staging(outbound_, total(what.sent));
      const vector_view<std::byte> inbound = staging(inbound_, total(what.received));
      copy_bytes(exec_, outbound.data, send, outbound.size);
      wait_for(exec_);
      on_host(world, outbound.data, inbound.data, what);
      copy_bytes(exec_, receive, inbound.data, inbound.size);
    }
  }

  template <class Transport>
  void on_host(Transport& world, const std::byte* send, std::byte* receive, const sizes& what) {
    world.start(list(host_, send, receive, what));
    await([&] { return world.test(); });
  }

#if HMOE_WITH_MPI
  void on_host(mpi_transport& /*world*/, const std::byte* send, std::byte* receive, const sizes& what) {
    if (what.unit > INT_MAX) refuse("MPI's own collectives take at most ", INT_MAX, " bytes per pair.");
    const int unit = static_cast<int>(what.unit);
    // MPI_Ialltoall could be polled, but it is not the algorithm that people compare with.
    if (!watchdog_) {
      watchdog_ = std::make_unique<watchdog>(
          time_span(context_.settings().timeout),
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

  /// Grows `kept` if it must. The old block stays, since freeing pinned memory waits for the whole GPU.
  vector_view<std::byte> staging(std::vector<buffer<std::byte>>& kept, std::int64_t bytes) {
    if (kept.empty() || kept.back().view().size < bytes)
      kept.emplace_back(exec_, bytes, memory_kind::staging);
    return kept.back().view().slice(0, bytes);
  }

  /// Lists the peers' messages, and copies this rank's own block on `where`.
  template <class Where>
  batch list(const Where& where, const std::byte* send, std::byte* receive, const sizes& what) {
    sends_.clear();
    receives_.clear();
    for (int peer = 0; peer < context_.size(); ++peer) {
      const std::int64_t sent = what.sent[peer] * what.unit;
      const std::int64_t received = what.received[peer] * what.unit;
      if (peer == context_.rank()) {
        copy_bytes(where, receive, send, sent);
      } else {
        if (sent > 0) sends_.push_back({peer, send, sent});
        if (received > 0) receives_.push_back({peer, receive, received});
      }
      send += sent;
      receive += received;
    }
    return {sends_, receives_};
  }

  template <class Done>
  void await(const Done& done) const {
    if (!wait_until(time_span(context_.settings().timeout), done)) throw timed_out();
  }

  error timed_out() const {
    return {errc::timeout, text("rank ", context_.rank(), " waited ", context_.settings().timeout,
                                " s in the native all-to-all.")};
  }

  const rank_context& context_;
  Executor exec_;
  host_executor host_;
  std::vector<buffer<std::byte>> outbound_;
  std::vector<buffer<std::byte>> inbound_;
  std::vector<int> equal_;
  std::vector<int> send_starts_;
  std::vector<int> receive_starts_;
  std::vector<outgoing_message> sends_;
  std::vector<incoming_message> receives_;
  std::unique_ptr<watchdog> watchdog_;
};

}  // namespace hmoe::bench
