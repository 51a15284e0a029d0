// CUDA's `async_queue`: a second stream, forked from the caller's and joined again by events, so it can be
// captured.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include <hmoe/detail/cuda/device_io.cuh>
#include <hmoe/detail/cuda/rows.cuh>
#include <hmoe/detail/dispatch/move/transfer.hpp>

namespace hmoe::detail {

template <class Backend>
class stream_queue {
 public:
  stream_queue(dispatch_parts<Backend>& parts, int max_multiprocessors)
      : context_(parts.ranks), parts_(parts), backend_(stream_.get(), context_.memory()) {
    backend_.cap_blocks(max_multiprocessors);
  }

  std::uint64_t submit(const transfer<Backend>& job) {
    forked_.record(context_.backend().stream());
    forked_.hold(stream_.get());
    try {
      job.perform(parts_, backend_, job);
    } catch (...) {
      join_after_failure();
      throw;
    }
    done_[++submitted_ % done_.size()].record(stream_.get());
    return submitted_;
  }

  /// Holds the caller's stream back; the host does not wait.
  void wait(std::uint64_t ticket) {
    if (ticket <= joined_) return;
    done_[ticket % done_.size()].hold(context_.backend().stream());
    joined_ = ticket;
  }

  void join() { wait(submitted_); }

  // The host does none of a call's work later, and a failure on the GPU shows in `device_io::check`.
  static void join_host_work() {}
  static void report_failure() {}
  static void close() {}

 private:
  /// With more calls in flight, a wait merely covers later ones too.
  static constexpr std::size_t events = 8;

  /// There is no ticket to wait for, but the failed call has still put NaN in its outputs.
  void join_after_failure() noexcept {
    try {
      forked_.record(stream_.get());
      forked_.hold(context_.backend().stream());
    } catch (const error&) {  // NOLINT(bugprone-empty-catch): the first failure is the one to report
    }
  }

  rank_context<Backend>& context_;
  dispatch_parts<Backend>& parts_;
  cuda_stream stream_;
  Backend backend_;
  cuda_event forked_;
  std::array<cuda_event, events> done_;
  std::uint64_t submitted_ = 0;
  std::uint64_t joined_ = 0;
};

}  // namespace hmoe::detail
