/// @file
/// The UCX transport, for TCP, InfiniBand and RoCE without MPI. It includes `<ucp/api/ucp.h>`.
#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <hmoe/core/transport.hpp>
#include <hmoe/detail/transport/ucx_endpoint.hpp>
#include <hmoe/detail/values/timeout.hpp>

namespace hmoe {

/// Options of `ucx_transport`.
struct ucx_options {
  /// The deadline for constructing the transport; 30 s by default. Later calls have their own objects'
  /// deadlines.
  std::chrono::duration<double> timeout = detail::default_timeout;
  /// Whether UCX works in the messages' own memory, which RDMA and GPU memory need. A failed batch can then
  /// not be withdrawn. Left empty, it is whether UCX takes CUDA memory. It holds only if it does on all
  /// ranks.
  std::optional<bool> zero_copy{};
  /// At an address, rank 0 refuses a process that has another name, so that two jobs cannot mix. It is no
  /// password.
  std::string job_name{};
  /// The network devices that UCX may use and listen on, such as `eth0,mlx5_0:1`, unless `UCX_NET_DEVICES` is
  /// set. Left empty, they are all devices, or `lo` at a loopback address.
  std::string devices{};
};

/// Moves bytes between processes or threads that need no launcher. Only construction is collective.
/// If UCX fails, it throws `errc::backend`, with the `ucs_status_t` as the native code.
///
/// It sets UCX's `TCP_TX_SEG_SIZE`, `TCP_CONN_NB`, `CM_REUSEADDR` and, without `zero_copy`, `RNDV_THRESH`,
/// whatever the environment says. A program that includes this header gets SIGHUP back from UCX unless
/// `UCX_DEBUG_SIGNO` is set, and a crash's signals unless `UCX_HANDLE_ERRORS` or `UCX_ERROR_SIGNALS` is.
class ucx_transport {
 public:
  /// A blocking all-gather: it puts each rank's `mine`, which are equally long, into `all`, in rank order.
  using all_gather_function = std::function<void(std::span<const std::byte> mine, std::span<std::byte> all)>;

  /// Collective and blocking. Rank 0 listens at `address`, which is `HOST:PORT` or `[IPV6]:PORT`, for as long
  /// as its transport lives. The ranks may start in any order. While the job is in `run_with_recovery`, a
  /// process that takes a lost rank's place makes the same call. Throws `errc::timeout` after
  /// `options.timeout`, and `errc::disagreement` if rank 0 has another size or job name, or if two processes
  /// claim one rank before the start.
  ucx_transport(const std::string& address, int rank, int size, const ucx_options& options = {})
      : endpoint_(address, rank, size, options.timeout,
                  {options.zero_copy, options.devices, options.job_name}) {}

  /// Collective and blocking. It calls `all_gather` twice, and does not keep it. If UCX cannot start on one
  /// rank, all throw and say why.
  ucx_transport(const all_gather_function& all_gather, int rank, int size, const ucx_options& options = {})
      : endpoint_(all_gather, rank, size, options.timeout, {options.zero_copy, options.devices}) {}

  /// Local. A transport among some ranks of `job`, as `run_with_recovery` makes them. It shares the job's
  /// connections, and from now on only `run_with_recovery` may use `job`. Throws `errc::invalid_argument`
  /// unless this rank is a member.
  ucx_transport(const ucx_transport& job, const member_list& members) : endpoint_(job.endpoint_, members) {}

  /// It can be neither copied nor moved, since dispatchers and communicators refer to it.
  ucx_transport(const ucx_transport&) = delete;
  /// It cannot be assigned either.
  ucx_transport& operator=(const ucx_transport&) = delete;
  /// Waits up to 1 s for the peers to confirm its last messages, or 0.25 s after a failure.
  ~ucx_transport() = default;

  /// This rank, from 0.
  int rank() const { return endpoint_.rank(); }
  /// The number of ranks.
  int size() const { return endpoint_.size(); }
  /// It matches tags, receives short messages, and may be called from any thread. With `zero_copy` it takes
  /// device memory if every rank's UCX does, and without it withdraws batches.
  transport_features features() const { return endpoint_.features(); }

  /// Posts the batch's receives and sends, without waiting. It allocates only for a new peer, or a batch
  /// longer than any before. Throws `errc::poisoned` after `abandon`.
  void start(const batch& messages) { endpoint_.start(messages); }
  /// Lets UCX make progress, and says whether the batch is done. It does not block. Soon after an awaited
  /// peer's connection has broken, it throws `errc::backend` with that peer as the suspect.
  bool test() { return endpoint_.test(); }
  /// Appends the peers whose messages are unfinished, some perhaps twice.
  void waiting_for(std::vector<int>& peers) { endpoint_.waiting_for(peers); }
  /// Withdraws the batch, and refuses later ones. Notices still travel. It returns false only with
  /// `zero_copy`, for messages that have begun.
  bool abandon() { return endpoint_.abandon(); }
  /// After that, a function that lists the memory of the messages that still go on.
  std::function<std::vector<std::span<const std::byte>>()> late_memory() const {
    return endpoint_.late_memory();
  }
  /// Sends a copy of `notice` to every other rank that can be reached, without waiting, and returns true.
  bool notify(std::string_view notice) { return endpoint_.notify(notice); }
  /// As `notify`, to one other rank.
  bool notify_one(int peer, std::string_view notice) { return endpoint_.notify_one(peer, notice); }
  /// The next notice that has arrived, if any. It does not block.
  std::optional<std::string> poll_notice() { return endpoint_.poll_notice(); }

 private:
  detail::ucx_endpoint endpoint_;
};

}  // namespace hmoe
