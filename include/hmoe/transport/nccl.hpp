/// @file
/// The NCCL transport. It needs the CUDA runtime and NCCL 2.18 or newer, but not nvcc.
#pragma once

#include <nccl.h>

#include <chrono>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include <hmoe/core/transport.hpp>
#include <hmoe/detail/comm/any_transport.hpp>
#include <hmoe/detail/transport/nccl_endpoint.hpp>
#include <hmoe/detail/values/timeout.hpp>

namespace hmoe {

/// Options of `nccl_transport` and `nccl_over_mpi_transport`.
struct nccl_options {
  /// The deadline for making the communicator, and for the last batch to end at destruction; 30 s by default.
  std::chrono::duration<double> timeout = detail::default_timeout;
  /// The most multiprocessors that NCCL's kernels may use; 0 leaves it to NCCL. NCCL works with powers of
  /// two, so it gets the largest that is not above this.
  int max_multiprocessors = 0;
};

/// Moves bytes over a private, nonblocking NCCL communicator, which it may abort after a failure. Device
/// memory moves on the caller's stream, and can be captured. Destroy graphs that captured it before the
/// transport. An NCCL or CUDA call that fails throws `errc::backend`, with that library's code as the native
/// one.
class nccl_transport {
 public:
  /// Collective and blocking. Makes a communicator among the ranks of `comm`, whose GPU must be current.
  /// `comm` carries one broadcast, which has the deadline unless `comm` is blocking and has yet to connect.
  /// Throws `errc::timeout` if a rank does not take part, and `errc::invalid_argument` for a null `comm` or a
  /// bad option.
  explicit nccl_transport(ncclComm_t comm, const nccl_options& options = {})
      : endpoint_(comm, options.timeout, options.max_multiprocessors) {}

  /// Collective and blocking. Makes a communicator for the current GPU, from an id that all ranks share.
  /// Throws `errc::timeout` if a rank does not take part, and `errc::invalid_argument` for a bad option.
  nccl_transport(const ncclUniqueId& id, int rank, int size, const nccl_options& options = {})
      : endpoint_(id, rank, size, options.timeout, options.max_multiprocessors) {}

  /// It can be neither copied nor moved, since dispatchers and communicators refer to it.
  nccl_transport(const nccl_transport&) = delete;
  /// It cannot be assigned either.
  nccl_transport& operator=(const nccl_transport&) = delete;
  /// Waits for the last batch, for at most the timeout, and then up to 2 s for NCCL to destroy the
  /// communicator. If the batch does not end, it aborts the communicator instead.
  ~nccl_transport() = default;

  /// NCCL cannot reach some ranks while another is stuck, so roll calls need a second transport among the
  /// same ranks, which must outlive this one. Without it, a timeout names every peer of the stuck batch.
  /// It is not collective, but every rank should call it. Throws `errc::invalid_argument` if the rank or size
  /// differs.
  template <transport Transport>
  void use_for_roll_calls(Transport& other) {
    endpoint_.use_for_roll_calls(detail::erase(other));
  }

  /// This process's rank in the communicator.
  int rank() const { return endpoint_.rank(); }
  /// The number of ranks in the communicator.
  int size() const { return endpoint_.size(); }

  /// It stages host memory, and so can withdraw it. A group's messages move side by side, while each stage is
  /// several launches, so few stages win. These are estimates from NCCL's published latencies, for NVLink and
  /// 200 Gbit/s a GPU.
  static transport_features features() {
    return {.costs = {.network_message_seconds = 0.2e-6,
                      .network_bytes_per_second = 100e9,
                      .local_message_seconds = 0.1e-6,
                      .local_bytes_per_second = 1000e9,
                      .stage_seconds = 20e-6},
            .withdraws_batches = true};
  }

  /// Begins a batch in device memory, as one NCCL group on the `cudaStream_t`. Call `test` until it returns
  /// true before putting more work on that stream. Throws `errc::poisoned` once the communicator has been
  /// aborted.
  void enqueue(const batch& messages, void* stream) { endpoint_.enqueue(messages, stream); }
  /// Begins a batch in host memory, which goes through pinned and device staging on a private stream. The
  /// staging grows with the largest batch. Throws `errc::poisoned` once the communicator has been aborted.
  void start(const batch& messages) { endpoint_.start(messages); }
  /// After `start`, says whether the batch is done; after `enqueue`, whether it is on the stream. It does not
  /// block.
  bool test() { return endpoint_.test(); }

  /// Aborts the communicator, for which it waits briefly, and abandons the roll-call transport. Returns true
  /// if a batch in host memory was in flight, since that memory is never touched again.
  bool abandon() { return endpoint_.abandon(); }
  /// A function that aborts the communicator, and so ends its kernels. Any thread may call it, even after the
  /// transport has been destroyed.
  std::function<void()> interrupter() const { return endpoint_.interrupter(); }

  /// Sends `notice` through the roll-call transport. Returns false if there is none.
  bool notify(std::string_view notice) { return endpoint_.notify(notice); }
  /// As `notify`, to one other rank.
  bool notify_one(int peer, std::string_view notice) { return endpoint_.notify_one(peer, notice); }
  /// The next notice that has arrived through the roll-call transport, if any.
  std::optional<std::string> poll_notice() { return endpoint_.poll_notice(); }

  /// @private
  friend const void* transport_address(const nccl_transport& self) { return &self; }

 private:
  detail::nccl_endpoint endpoint_;
};

}  // namespace hmoe
