// A deadline for calls that block without one, such as MPI's collectives.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>
#include <utility>

namespace hmoe::bench {

/// It reads no clock around a call, so that it adds nothing to the time being measured.
class watchdog {
 public:
  /// `expire` runs once, on another thread, if a call outlasts `timeout`. The call is then still blocked.
  watchdog(std::chrono::duration<double> timeout, std::function<void()> expire)
      : thread_([this, timeout, action = std::move(expire)] { watch(timeout, action); }) {}
  watchdog(const watchdog&) = delete;
  watchdog& operator=(const watchdog&) = delete;
  ~watchdog() {
    {
      const std::scoped_lock lock(mutex_);
      stopping_ = true;
    }
    stop_.notify_one();
    thread_.join();
  }

  /// For one thread, and a `call` that does not throw.
  template <class Call>
  void guard(const Call& call) {
    current_call_.store(++calls_, std::memory_order_relaxed);
    call();
    current_call_.store(no_call, std::memory_order_relaxed);
  }

 private:
  static constexpr std::uint64_t no_call = 0;
  /// Looks are counted instead of seconds, so a job that was suspended has used up only one.
  static constexpr int looks_per_timeout = 10;

  void watch(std::chrono::duration<double> timeout, const std::function<void()>& expire) {
    std::unique_lock lock(mutex_);
    std::uint64_t last_seen = no_call;
    for (int looks = 0; looks < looks_per_timeout;) {
      if (stop_.wait_for(lock, timeout / looks_per_timeout, [&] { return stopping_; })) return;
      const std::uint64_t seen = current_call_.load(std::memory_order_relaxed);
      looks = seen != no_call && seen == last_seen ? looks + 1 : 0;
      last_seen = seen;
    }
    expire();
  }

  std::uint64_t calls_ = 0;
  std::atomic<std::uint64_t> current_call_ = no_call;
  std::mutex mutex_;
  std::condition_variable stop_;
  bool stopping_ = false;
  std::thread thread_;  // last, since it uses the rest
};

}  // namespace hmoe::bench
