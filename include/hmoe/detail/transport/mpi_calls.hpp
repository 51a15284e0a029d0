// Calls MPI safely: from one thread at a time, with errors as exceptions, and with a deadline on every wait.
#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <string>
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

#include <hmoe/detail/comm/open_files.hpp>
#include <hmoe/detail/core/deadline.hpp>
#include <hmoe/detail/core/deferred_release.hpp>
#include <hmoe/detail/core/process.hpp>
#include <hmoe/detail/values/require.hpp>

namespace hmoe::detail {

struct mpi_request {
  MPI_Request handle = MPI_REQUEST_NULL;
  int peer = 0;
};

inline bool mpi_running() {
  int started = 0;
  int ended = 0;
  MPI_Initialized(&started);
  MPI_Finalized(&ended);
  return started != 0 && ended == 0;
}

/// Two transports' split calls run on two threads, which `MPI_THREAD_SERIALIZED` does not allow into MPI
/// at once.
inline std::unique_lock<std::mutex> lock_mpi() {
  struct mpi_lock {
    std::mutex mutex;
  };
  return std::unique_lock(process_wide<mpi_lock>().mutex);
}

/// Open MPI 4 answers with how it was built, even if its support is switched off.
inline bool mpi_surely_cuda_aware() {
#if defined(MPIX_CUDA_AWARE_SUPPORT) && MPIX_CUDA_AWARE_SUPPORT && OMPI_MAJOR_VERSION >= 5
  return MPIX_Query_cuda_support() != 0;
#else
  return false;
#endif
}

inline void check_mpi(int status, const char* function, int peer = -1) {
  if (status == MPI_SUCCESS) return;
  char said[MPI_MAX_ERROR_STRING]{};  // nvcc misspells a std::array of this size
  int length = 0;
  MPI_Error_string(status, said, &length);
  throw error(
      errc::backend,
      text(function, peer < 0 ? "" : text(" with rank ", peer), " failed: ", said, " (code ", status, ")."),
      status, peer < 0 ? std::vector<int>() : std::vector{peer});
}

inline bool request_done(mpi_request& pending) {
  int flag = 0;
  check_mpi(MPI_Test(&pending.handle, &flag, MPI_STATUS_IGNORE), "a message", pending.peer);
  return flag != 0;
}

/// Lets other transports' threads into MPI between polls.
template <class Done>
bool poll_mpi_for(std::unique_lock<std::mutex>& lock, time_span limit, const Done& finished) {
  lock.unlock();
  const bool in_time = poll_for(limit, [&] {
    const std::lock_guard held(lock);
    return finished();
  });
  lock.lock();
  return in_time;
}

/// Collective, and blocks for at most `timeout`. `rank` is for the error.
inline MPI_Comm duplicate_communicator(std::unique_lock<std::mutex>& lock, MPI_Comm comm, int rank,
                                       time_span timeout) {
  // Duplicating takes several rounds, and MPI may attend to its sockets only every few polls.
  constexpr int polls_between_sleeps = 8;
  const auto copy = std::make_shared<MPI_Comm>(MPI_COMM_NULL);
  mpi_request pending{.peer = -1};
  check_mpi(MPI_Comm_idup(comm, copy.get(), &pending.handle), "MPI_Comm_idup");
  const auto made = [&] {
    for (int poll = 0; poll < polls_between_sleeps; ++poll) {
      if (request_done(pending)) return true;
    }
    return false;
  };
  if (!poll_mpi_for(lock, timeout, made)) {
    deferred_releases::add({.held = copy});  // MPI may yet write it
    const std::string trouble = open_file_problem();
    fail(errc::timeout, "rank ", rank, " waited ", timeout.count(),
         " s for the other ranks to construct an mpi_transport. "
         "Every rank of the communicator must; if all do, check the network and ulimit -n.",
         trouble.empty() ? "" : " This rank " + trouble);
  }
  return *copy;
}

/// A freed communicator's context is reused, and a late message then matches on the new one, or crashes
/// Open MPI. So it is freed only once every rank has let go of it unharmed: now, or along with a later one.
inline void free_when_unused(MPI_Comm comm) noexcept {
  // Ranks that destroy together are within this of each other.
  constexpr time_span longest_wait{0.1};
  struct unfreed_communicator {
    MPI_Comm comm;
    MPI_Request barrier;
  };
  const auto release = [](unfreed_communicator& old) {
    int passed = 0;
    MPI_Test(&old.barrier, &passed, MPI_STATUS_IGNORE);
    return passed != 0 && MPI_Comm_free(&old.comm) == MPI_SUCCESS;
  };
  unfreed_communicator mine{comm, MPI_REQUEST_NULL};
  auto lock = lock_mpi();
  if (MPI_Ibarrier(comm, &mine.barrier) != MPI_SUCCESS) return;
  const bool released = poll_mpi_for(lock, longest_wait, [&] { return release(mine); });
  auto& waiting = process_wide<std::list<unfreed_communicator>>();
  waiting.remove_if(release);
  if (!released) waiting.push_back(mine);
}

}  // namespace hmoe::detail
