// NCCL's errors and versions, and the life of a communicator that hmoe made.
#pragma once

#include <cuda_runtime_api.h>
#include <nccl.h>
#include <sys/resource.h>

#include <atomic>
#include <bit>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include <hmoe/detail/core/deadline.hpp>
#include <hmoe/detail/core/process.hpp>
#include <hmoe/detail/cuda/runtime.hpp>

#if NCCL_VERSION_CODE < NCCL_VERSION(2, 18, 0)
#error "hmoe needs NCCL 2.18 or newer."
#endif

namespace hmoe::detail {

inline std::string nccl_remedy(ncclResult_t status) {
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  switch (status) {
    case ncclSystemError:
      return text(
          " This is often the open-file limit, now ", files.rlim_cur,
          ": raise ulimit -n or use the rail algorithm. Otherwise check /dev/shm and NCCL_SOCKET_IFNAME.");
    case ncclUnhandledCudaError:
      return " A GPU may be busy, out of memory or too old for this NCCL; run hmoe-doctor.";
    case ncclInvalidArgument:
    case ncclInvalidUsage:
      return " Check that no two ranks share a GPU, and that each called cudaSetDevice.";
    case ncclRemoteError:
      return " A peer exited, or the network failed; see that rank's output.";
    default:
      return "";
  }
}

inline void check_nccl(ncclResult_t status, const char* doing) {
  if (status == ncclSuccess || status == ncclInProgress) return;
  throw error(errc::backend,
              text("NCCL failed ", doing, ": ", ncclGetErrorString(status), " (code ",
                   static_cast<int>(status), ").", nccl_remedy(status), " NCCL_DEBUG=WARN shows more."),
              status);
}

/// The library that is loaded may be older than the header.
inline void check_nccl_version(int code) {
  if (code >= NCCL_VERSION(2, 18, 0)) return;
  const int major_unit = code < 10000 ? 1000 : 10000;  // the code changed form at 2.9
  fail(errc::backend, "the NCCL library is version ", code / major_unit, ".", code % major_unit / 100, ".",
       code % 100, "; hmoe needs 2.18 or newer. Check LD_LIBRARY_PATH.");
}

inline ncclConfig_t nccl_config(int max_multiprocessors) {
  require(max_multiprocessors >= 0, "max_multiprocessors is ", max_multiprocessors,
          "; it must not be negative.");
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;  // a blocking communicator waits without a deadline for a peer to connect
  if (max_multiprocessors > 0) {
    config.minCTAs = 1;
    // NCCL rounds the channels of sends and receives up to a power of two.
    config.maxCTAs = static_cast<int>(std::bit_floor(static_cast<unsigned>(max_multiprocessors)));
  }
  return config;
}

/// Whether the communicator's latest call has been carried out.
inline bool nccl_ready(ncclComm_t comm) {
  ncclResult_t state = ncclSuccess;
  check_nccl(ncclCommGetAsyncError(comm, &state), "to query the communicator");
  check_nccl(state, "in the background");
  if (state != ncclSuccess) return false;
  // From 2.19 to 2.25 the query above leaves the finished group attached to this thread, whose next call on
  // another communicator then crashes. This one detaches it.
  int ranks = 0;
  check_nccl(ncclCommCount(comm, &ranks), "to query the communicator");
  return true;
}

/// Owns a communicator. Any thread may end it.
class nccl_communicator {
 public:
  /// Returns before the ranks have connected.
  nccl_communicator(const ncclUniqueId& id, int rank, int size, ncclConfig_t config) {
    ncclComm_t made = nullptr;
    check_nccl(ncclCommInitRankConfig(&made, size, id, rank, &config), "to make a communicator");
    handle_ = made;
    endings_under_way();  // now, so that the wait at exit comes after a static transport's destructor
  }

  /// Returns `body(handle)`.
  template <class Body>
  auto use(const Body& body) {
    const std::lock_guard lock(in_use_);
    const ncclComm_t comm = handle_;
    if (comm == nullptr)
      fail(errc::poisoned, "the transport was abandoned after an earlier failure; make a new one.");
    return body(comm);
  }

  bool ending() const { return handle_ == nullptr; }
  bool ended() const { return *ended_; }

  /// Calls `finish`, which aborts or destroys, on a thread of its own, since it waits for every graph that
  /// captured the communicator. Waits for that thread for at most `longest_wait`.
  void end(ncclResult_t (*finish)(ncclComm_t), time_span longest_wait) {
    // A call that takes longer is blocked in a launch, behind the very kernel that an abort ends.
    std::unique_lock lock(in_use_, std::defer_lock);
    poll_for(longest_call, [&] { return lock.try_lock(); });
    const ncclComm_t comm = handle_.exchange(nullptr);
    if (comm != nullptr) {
      std::atomic<int>& under_way = endings_under_way();
      std::thread([finish, comm, device = device_, &under_way, ended = ended_] {
        // NCCL ends by setting the thread's device again, which would make a context on a new thread's GPU 0.
        if (cudaSetDevice(device) != cudaSuccess) cudaGetLastError();
        finish(comm);
        *ended = true;
        --under_way;
      }).detach();
      ++under_way;
    }
    lock = {};
    poll_for(longest_wait, [&] { return ended(); });
  }

 private:
  /// Calls on a nonblocking communicator only hand work over.
  static constexpr time_span longest_call{0.5};
  /// An abort that is not waiting for a graph takes a second or two.
  static constexpr time_span wait_at_exit{5};

  /// The process waits for them at exit, or CUDA would be torn down under them. Handlers run in reverse
  /// order, and CUDA's is older than ours.
  static std::atomic<int>& endings_under_way() {
    struct endings {
      std::atomic<int> count = 0;
    };
    [[maybe_unused]] static const int registered =
        std::atexit([] { poll_for(wait_at_exit, [] { return process_wide<endings>().count <= 0; }); });
    return process_wide<endings>().count;
  }

  int device_ = current_device();
  std::mutex in_use_;
  std::atomic<ncclComm_t> handle_ = nullptr;
  std::shared_ptr<std::atomic<bool>> ended_ = std::make_shared<std::atomic<bool>>(false);
};

}  // namespace hmoe::detail
