/// @file
/// The MPI transport.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// The C++ bindings were removed from the standard, and would need another library.
#ifndef OMPI_SKIP_MPICXX
#define OMPI_SKIP_MPICXX
#endif
#ifndef MPICH_SKIP_MPICXX
#define MPICH_SKIP_MPICXX
#endif
#include <mpi.h>
#ifdef OPEN_MPI
#include <mpi-ext.h>
#endif

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include <hmoe/core/transport.hpp>
#include <hmoe/detail/comm/open_files.hpp>
#include <hmoe/detail/core/deadline.hpp>
#include <hmoe/detail/core/deferred_release.hpp>

namespace hmoe {

struct mpi_options {
  /// The deadline for constructing the transport.
  std::chrono::duration<double> timeout = detail::default_timeout;
  /// Whether MPI takes pointers to GPU memory; if it does not, rows are staged through pinned memory. Left
  /// empty, it is true only where that is certain: with Open MPI 5 or newer, if that says so.
  std::optional<bool> cuda_aware{};
};

/// Moves bytes over a private duplicate of an MPI communicator. Split calls progress in the background if MPI
/// was initialised with `MPI_THREAD_SERIALIZED` (then make no MPI call of your own meanwhile) or more.
class mpi_transport {
 public:
  /// Collective, and blocks for at most `timeout`.
  explicit mpi_transport(MPI_Comm comm, std::chrono::duration<double> timeout = detail::default_timeout)
      : mpi_transport(comm, mpi_options{.timeout = timeout}) {}

  /// Collective, and blocks for at most `options.timeout`.
  mpi_transport(MPI_Comm comm, const mpi_options& options) {
    detail::check_timeout(options.timeout);
    detail::require(running(), "MPI is not running; call MPI_Init first, and MPI_Finalize last.");
    detail::require(comm != MPI_COMM_NULL, "the MPI communicator is MPI_COMM_NULL.");
    auto lock = take_turn();
    int two_groups = 0;
    check(MPI_Comm_test_inter(comm, &two_groups), "MPI_Comm_test_inter");
    detail::require(two_groups == 0,
                    "the MPI communicator joins two groups; call MPI_Intercomm_merge first.");
    check(MPI_Comm_rank(comm, &rank_), "MPI_Comm_rank");
    check(MPI_Comm_size(comm, &size_), "MPI_Comm_size");
    duplicate(lock, comm, options.timeout);
    check(MPI_Comm_set_errhandler(comm_, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
    int* largest_tag = nullptr;
    int found = 0;
    check(MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, static_cast<void*>(&largest_tag), &found),
          "MPI_Comm_get_attr");
    if (found != 0) notice_tag_ = *largest_tag;
    int level = MPI_THREAD_SINGLE;
    check(MPI_Query_thread(&level), "MPI_Query_thread");
    features_ = {.matches_tags = true,
                 .device_memory = options.cuda_aware.value_or(surely_cuda_aware()),
                 .any_thread = level >= MPI_THREAD_SERIALIZED,
                 .network_message_bytes = eager_bytes};
  }
  mpi_transport(const mpi_transport&) = delete;
  mpi_transport& operator=(const mpi_transport&) = delete;
  ~mpi_transport() {
    if (!process_.inherited() && running() && !abandoned_ && requests_.empty()) retire(comm_);
  }

  int rank() const { return rank_; }
  int size() const { return size_; }

  transport_features features() const { return features_; }

  void start(const batch& messages) {
    if (abandoned_)
      detail::fail(errc::poisoned, "the transport was abandoned after an earlier failure; make a new one.");
    detail::require(running(), "MPI was finalised before this call.");
    const auto lock = take_turn();
    // A message of another call then never matches, and so cannot overrun a buffer.
    const int tag = static_cast<int>(messages.tag % notice_tag_);
    for (const incoming_message& message : messages.receives) {
      in_pieces(message, [&](std::int64_t start, int bytes, MPI_Request* request) {
        check(MPI_Irecv(static_cast<char*>(message.data) + start, bytes, MPI_BYTE, message.peer, tag, comm_,
                        request),
              "MPI_Irecv", message.peer);
      });
    }
    receives_ = requests_.size();
    for (const outgoing_message& message : messages.sends) {
      in_pieces(message, [&](std::int64_t start, int bytes, MPI_Request* request) {
        check(MPI_Isend(static_cast<const char*>(message.data) + start, bytes, MPI_BYTE, message.peer, tag,
                        comm_, request),
              "MPI_Isend", message.peer);
      });
    }
  }

  bool test() {
    const auto lock = take_turn();
    // Testing one request advances them all, and keeps a poll cheap however long the batch is.
    while (finished_ < requests_.size()) {
      if (!done(requests_[finished_])) return false;
      ++finished_;
    }
    requests_.clear();
    finished_ = 0;
    return true;
  }

  void waiting_for(std::vector<int>& peers) {
    const auto lock = take_turn();
    // A peer's pieces finish in order, so its last one tells.
    for (std::size_t i = finished_; i < requests_.size(); ++i) {
      const bool last =
          i + 1 == requests_.size() || i + 1 == receives_ || requests_[i + 1].peer != requests_[i].peer;
      if (last && !done(requests_[i])) peers.push_back(requests_[i].peer);
    }
  }

  /// Cancels what it can. A receive that has begun, or any send, may still go on.
  bool abandon() {
    const auto lock = take_turn();
    abandoned_ = true;
    const bool nothing_in_flight = requests_.empty();
    for (std::size_t i = finished_; i < requests_.size() && running(); ++i) {
      if (requests_[i].handle == MPI_REQUEST_NULL) continue;
      if (i < receives_) MPI_Cancel(&requests_[i].handle);
      MPI_Request_free(&requests_[i].handle);
    }
    requests_.clear();
    finished_ = 0;
    return nothing_in_flight;
  }

  bool notify(std::string_view notice) {
    if (!running()) return false;
    const auto lock = take_turn();
    const auto kept = std::make_shared<std::string>(notice);
    detail::deferred_releases::add({.held = kept});  // a send to a dead rank never ends
    for (int peer = 0; peer < size_; ++peer) {
      MPI_Request request = MPI_REQUEST_NULL;
      if (peer != rank_ && MPI_Isend(kept->data(), static_cast<int>(kept->size()), MPI_BYTE, peer,
                                     notice_tag_, comm_, &request) == MPI_SUCCESS) {
        MPI_Request_free(&request);
      }
    }
    return true;
  }

  std::optional<std::string> poll_notice() {
    const auto lock = take_turn();
    int arrived = 0;
    MPI_Status status;
    if (running()) check(MPI_Iprobe(MPI_ANY_SOURCE, notice_tag_, comm_, &arrived, &status), "MPI_Iprobe");
    if (arrived == 0) return std::nullopt;
    int bytes = 0;
    MPI_Get_count(&status, MPI_BYTE, &bytes);
    const auto notice = std::make_shared<std::string>(bytes, '\0');
    in_flight pending{.peer = status.MPI_SOURCE};
    check(MPI_Irecv(notice->data(), bytes, MPI_BYTE, pending.peer, notice_tag_, comm_, &pending.handle),
          "MPI_Irecv", pending.peer);
    if (detail::poll_for(notice_wait, [&] { return done(pending); })) return *notice;
    detail::deferred_releases::add({.held = notice});  // its sender stopped halfway, and may yet go on
    return std::nullopt;
  }

 private:
  /// Just under Open MPI's 64 KiB eager limit for TCP. Longer messages wait for an acknowledgement, which
  /// queues behind the data going the other way.
  static constexpr std::int64_t eager_bytes = std::int64_t{63} << 10;
  /// MPI's counts are `int`.
  static constexpr std::int64_t largest_piece = std::int64_t{1} << 30;
  /// The largest tag that every MPI allows.
  static constexpr int least_largest_tag = 32767;
  /// A notice that has begun to arrive is a few kilobytes at most.
  static constexpr detail::time_span notice_wait{0.2};

  /// Ranks that destroy together are within this of each other.
  static constexpr detail::time_span farewell_patience{0.1};

  /// Duplicating takes several rounds, and MPI may attend to its sockets only every few polls.
  static constexpr int polls_between_naps = 8;

  struct in_flight {
    MPI_Request handle = MPI_REQUEST_NULL;
    int peer = 0;
  };

  static bool running() {
    int started = 0;
    int ended = 0;
    MPI_Initialized(&started);
    MPI_Finalized(&ended);
    return started != 0 && ended == 0;
  }

  /// Two transports' split calls run on two threads, which `MPI_THREAD_SERIALIZED` does not allow into MPI
  /// at once.
  static std::unique_lock<std::mutex> take_turn() {
    struct one_caller {
      std::mutex mutex;
    };
    return std::unique_lock(detail::process_wide<one_caller>().mutex);
  }

  /// Open MPI 4 answers with how it was built, even if its support is switched off.
  static bool surely_cuda_aware() {
#if defined(MPIX_CUDA_AWARE_SUPPORT) && MPIX_CUDA_AWARE_SUPPORT && OMPI_MAJOR_VERSION >= 5
    return MPIX_Query_cuda_support() != 0;
#else
    return false;
#endif
  }

  static void check(int status, const char* function, int peer = -1) {
    if (status == MPI_SUCCESS) return;
    char said[MPI_MAX_ERROR_STRING]{};  // nvcc misspells a std::array of this size
    int length = 0;
    MPI_Error_string(status, said, &length);
    throw error(errc::backend,
                detail::text(function, peer < 0 ? "" : detail::text(" with rank ", peer), " failed: ", said,
                             " (code ", status, ")."),
                status);
  }

  static bool done(in_flight& pending) {
    int flag = 0;
    check(MPI_Test(&pending.handle, &flag, MPI_STATUS_IGNORE), "a message", pending.peer);
    return flag != 0;
  }

  /// A freed communicator's context is reused, and a late message then matches on the new one, or crashes
  /// Open MPI. So it is freed only once every rank has let go of it unharmed: now, or along with a later one.
  static void retire(MPI_Comm comm) noexcept {
    struct farewell {
      MPI_Comm comm;
      MPI_Request barrier;
    };
    const auto release = [](farewell& old) {
      int passed = 0;
      MPI_Test(&old.barrier, &passed, MPI_STATUS_IGNORE);
      return passed != 0 && MPI_Comm_free(&old.comm) == MPI_SUCCESS;
    };
    farewell mine{comm, MPI_REQUEST_NULL};
    auto lock = take_turn();
    if (MPI_Ibarrier(comm, &mine.barrier) != MPI_SUCCESS) return;
    const bool released = poll_in_turns(lock, farewell_patience, [&] { return release(mine); });
    auto& waiting = detail::process_wide<std::list<farewell>>();
    waiting.remove_if(release);
    if (!released) waiting.push_back(mine);
  }

  /// Lets other transports' threads into MPI between polls.
  template <class Done>
  static bool poll_in_turns(std::unique_lock<std::mutex>& lock, detail::time_span limit,
                            const Done& finished) {
    lock.unlock();
    const bool in_time = detail::poll_for(limit, [&] {
      const std::lock_guard turn(lock);
      return finished();
    });
    lock.lock();
    return in_time;
  }

  void duplicate(std::unique_lock<std::mutex>& lock, MPI_Comm comm, detail::time_span timeout) {
    const auto copy = std::make_shared<MPI_Comm>(MPI_COMM_NULL);
    in_flight pending{.peer = -1};
    check(MPI_Comm_idup(comm, copy.get(), &pending.handle), "MPI_Comm_idup");
    const auto made = [&] {
      for (int poll = 0; poll < polls_between_naps; ++poll) {
        if (done(pending)) return true;
      }
      return false;
    };
    if (!poll_in_turns(lock, timeout, made)) {
      detail::deferred_releases::add({.held = copy});  // MPI may yet write it
      const std::string trouble = detail::open_file_problem();
      detail::fail(errc::timeout, "rank ", rank_, " waited ", timeout.count(),
                   " s for the other ranks to construct an mpi_transport. "
                   "Every rank of the communicator must; if all do, check the network and ulimit -n.",
                   trouble.empty() ? "" : " This rank " + trouble);
    }
    comm_ = *copy;
  }

  template <class Message, class Post>
  void in_pieces(const Message& message, const Post& post) {
    for (std::int64_t start = 0; start < message.bytes; start += largest_piece) {
      requests_.push_back({.peer = message.peer});
      post(start, static_cast<int>(std::min(largest_piece, message.bytes - start)), &requests_.back().handle);
    }
  }

  detail::process_mark process_;
  MPI_Comm comm_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 0;
  int notice_tag_ = least_largest_tag;
  transport_features features_;
  bool abandoned_ = false;
  std::vector<in_flight> requests_;  // the receives, then the sends
  std::size_t receives_ = 0;
  std::size_t finished_ = 0;
};

}  // namespace hmoe
