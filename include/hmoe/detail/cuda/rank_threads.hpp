// Which threads of this process are ranks on GPUs.
//
// Freeing memory waits for its GPU, and may wait for every GPU that has peer access to it. Where another
// thread's kernel could be waiting there for the caller, memory must not be freed in the middle of a job.
#pragma once

#include <algorithm>
#include <mutex>
#include <thread>
#include <vector>

#include <hmoe/detail/core/process.hpp>

namespace hmoe::detail {

/// While it lives, the thread that made it counts as a rank.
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

  /// Whether no other thread is a rank.
  static bool alone_in_process() {
    registry& known = process_wide<registry>();
    const std::lock_guard lock(known.mutex);
    return std::ranges::all_of(
        known.ranks, [](const gpu_rank_thread* rank) { return rank->thread_ == std::this_thread::get_id(); });
  }

 private:
  struct registry {
    std::mutex mutex;
    std::vector<const gpu_rank_thread*> ranks;
  };

  std::thread::id thread_ = std::this_thread::get_id();
};

}  // namespace hmoe::detail
