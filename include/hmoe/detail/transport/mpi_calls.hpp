// Calls MPI safely: from one thread at a time, with errors as exceptions, and with a deadline on every wait.
#pragma once

#include <cstddef>
#include <mutex>
#include <span>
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

#include <hmoe/detail/core/deadline.hpp>
#include <hmoe/detail/core/process.hpp>
#include <hmoe/detail/values/require.hpp>

namespace hmoe::detail {

struct mpi_request {
  MPI_Request handle = MPI_REQUEST_NULL;
  int peer = 0;
  bool receives = false;
  std::span<const std::byte> memory{};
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

}  // namespace hmoe::detail
