/// @file
/// The MPI transport. It includes `<mpi.h>`, without MPI's C++ bindings.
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
#include <hmoe/detail/transport/mpi_endpoint.hpp>
#include <hmoe/detail/values/timeout.hpp>

namespace hmoe {

/// Options of `mpi_transport`.
struct mpi_options {
  /// The deadline for constructing the transport; 30 s by default. Later calls have their own objects'
  /// deadlines.
  std::chrono::duration<double> timeout = detail::default_timeout;
  /// Whether MPI takes pointers to GPU memory; if it does not, rows are staged through pinned memory. Left
  /// empty, it is true only where that is certain: with Open MPI 5 or newer, if that says so.
  std::optional<bool> cuda_aware{};
};

/// Moves bytes over a private duplicate of an MPI communicator. Split calls progress in the background if MPI
/// was initialised with `MPI_THREAD_SERIALIZED` (then make no MPI call of your own meanwhile) or more.
/// Only construction is collective. An MPI call that fails throws `errc::backend`, with MPI's code as the
/// native one.
class mpi_transport {
 public:
  /// As the constructor below, with `timeout` as the only option.
  explicit mpi_transport(MPI_Comm comm, std::chrono::duration<double> timeout = detail::default_timeout)
      : endpoint_(comm, timeout) {}

  /// Collective over `comm`. After `options.timeout` it holds a roll call, and throws `errc::timeout`
  /// with the missing ranks as suspects. Those notices travel on `comm` itself, with its largest tag but one.
  /// Throws `errc::invalid_argument` unless MPI is running and `comm` is an intracommunicator.
  mpi_transport(MPI_Comm comm, const mpi_options& options)
      : endpoint_(comm, options.timeout, options.cuda_aware) {}

  /// Local. A transport among some ranks of `job`, as `run_with_recovery` makes them. It works even if the
  /// others have died. From now on `job` may carry only notices, and a new list ends the use of the earlier
  /// ones. Throws `errc::invalid_argument` unless this rank is a member.
  mpi_transport(const mpi_transport& job, const member_list& members) : endpoint_(job.endpoint_, members) {}

  /// It can be neither copied nor moved, since dispatchers and communicators refer to it.
  mpi_transport(const mpi_transport&) = delete;
  /// It cannot be assigned either.
  mpi_transport& operator=(const mpi_transport&) = delete;
  /// Waits up to 0.1 s for the other ranks to destroy theirs, so that the duplicate can be freed. It may also
  /// run after `MPI_Finalize`.
  ~mpi_transport() = default;

  /// This process's rank in the communicator.
  int rank() const { return endpoint_.rank(); }
  /// The number of ranks in the communicator.
  int size() const { return endpoint_.size(); }
  /// It matches tags, receives short messages, and asks for messages of 63 KiB between nodes. `device_memory`
  /// follows `mpi_options::cuda_aware`, and `any_thread` follows MPI's thread level.
  transport_features features() const { return endpoint_.features(); }

  /// Posts the batch's receives and sends, without waiting. It allocates only for a batch longer than any
  /// before. Throws `errc::poisoned` after `abandon`, and `errc::invalid_argument` after `MPI_Finalize`.
  void start(const batch& messages) { endpoint_.start(messages); }
  /// Lets MPI make progress, and says whether the batch is done. It does not block.
  bool test() { return endpoint_.test(); }
  /// Appends the peers whose messages are unfinished, some perhaps twice. It does not block.
  void waiting_for(std::vector<int>& peers) { endpoint_.waiting_for(peers); }
  /// Cancels what it can, and refuses later batches. A receive that has begun, or any send, may still go on,
  /// and then it returns false.
  bool abandon() { return endpoint_.abandon(); }
  /// After that, a function that lists the memory of the messages that still go on. They end during later
  /// calls on any `mpi_transport`, once their peers have let go of this one.
  std::function<std::vector<std::span<const std::byte>>()> late_memory() const {
    return endpoint_.late_memory();
  }
  /// Sends a copy of `notice` to every other rank, without waiting. Returns false after `MPI_Finalize`.
  bool notify(std::string_view notice) { return endpoint_.notify(notice); }
  /// As `notify`, to one other rank.
  bool notify_one(int peer, std::string_view notice) { return endpoint_.notify_one(peer, notice); }
  /// The next notice that has arrived, if any. It waits up to 0.2 s for the rest of one that has begun to
  /// arrive.
  std::optional<std::string> poll_notice() { return endpoint_.poll_notice(); }

  /// @private
  friend const detail::mpi_endpoint& endpoint_of(const mpi_transport& self) { return self.endpoint_; }

 private:
  detail::mpi_endpoint endpoint_;
};

}  // namespace hmoe
