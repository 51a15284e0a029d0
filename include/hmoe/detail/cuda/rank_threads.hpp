// Which threads of this process are ranks on which GPUs.
//
// Freeing GPU memory waits for the GPU, and freeing pinned memory may wait for all of them. Where another
// thread's kernel could be waiting there for the caller, memory must not be freed in the middle of a job.
#pragma once

#include <algorithm>
#include <mutex>
#include <thread>
#include <vector>

#include <hmoe/detail/core/process.hpp>
#include <hmoe/detail/cuda/runtime.hpp>

namespace hmoe::detail {

/// While it lives, the thread that made it counts as a rank on the current GPU.
class gpu_rank_thread {
 public:
  gpu_rank_thread() {
    registry& known = process_wide<registry>();
    const std::lock_guard lock(known.mutex);
    known.ranks.push_back(this);
  }
  gpu_rank_thread(const gpu_rank_thread&) = delete;
  gpu_rank_thread& operator=(const gpu_rank_thread&) = delete;
  ~gpu_rank_thread() {
    registry& known = process_wide<registry>();
    const std::lock_guard lock(known.mutex);
    std::erase(known.ranks, this);
  }

  /// Whether no other thread is a rank on the current GPU.
  static bool alone_on_gpu() {
    const int device = current_device();
    return no_other([&](const gpu_rank_thread& rank) { return rank.device_ == device; });
  }
  /// Whether no other thread is a rank on any GPU.
  static bool alone_in_process() {
    return no_other([](const gpu_rank_thread& /*rank*/) { return true; });
  }

 private:
  struct registry {
    std::mutex mutex;
    std::vector<const gpu_rank_thread*> ranks;
  };

  template <class Counts>
  static bool no_other(const Counts& counts) {
    registry& known = process_wide<registry>();
    const std::lock_guard lock(known.mutex);
    return std::ranges::none_of(known.ranks, [&](const gpu_rank_thread* rank) {
      return rank->thread_ != std::this_thread::get_id() && counts(*rank);
    });
  }

  std::thread::id thread_ = std::this_thread::get_id();
  int device_ = current_device();
};

}  // namespace hmoe::detail
