// A thread that keeps the deadlines of work on GPUs. The caller's thread may be blocked inside CUDA, and a
// kernel cannot tell a lost peer from a job that is suspended, since its clock runs on.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include <hmoe/detail/core/deadline.hpp>
#include <hmoe/detail/core/process.hpp>

namespace hmoe::detail {

class watched {
 public:
  /// On the watchdog's thread, once a period.
  virtual void look() noexcept = 0;
  /// The process is exiting, and there will be no more looks.
  virtual void watch_ended() noexcept = 0;

 protected:
  ~watched() = default;
};

class watchdog {
 public:
  /// Only after CUDA has started, so that the thread ends before CUDA does.
  static void add(watched& subject) {
    watchdog& self = process_wide<watchdog>();
    const std::lock_guard lock(self.mutex_);
    if (self.exiting_) return subject.watch_ended();
    if (!self.thread_.joinable()) {
      self.thread_ = std::thread([&self] { self.run(); });
      std::atexit([] { process_wide<watchdog>().end(); });
    }
    self.subjects_.push_back(&subject);
    self.changed_.notify_one();
  }

  /// No look is under way once it returns.
  static void remove(watched& subject) {
    watchdog& self = process_wide<watchdog>();
    const std::lock_guard lock(self.mutex_);
    std::erase(self.subjects_, &subject);
  }

 private:
  /// Short beside any useful timeout, and too seldom to cost anything.
  static constexpr std::chrono::milliseconds period{50};

  void run() {
    std::unique_lock lock(mutex_);
    while (!exiting_) {
      for (watched* const subject : subjects_) subject->look();
      if (subjects_.empty())
        changed_.wait(lock);
      else
        changed_.wait_for(lock, period);
    }
  }

  void end() {
    {
      const std::lock_guard lock(mutex_);
      exiting_ = true;
      for (watched* const subject : std::exchange(subjects_, {})) subject->watch_ended();
    }
    changed_.notify_one();
    if (thread_.joinable()) thread_.join();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<watched*> subjects_;
  bool exiting_ = false;
  std::thread thread_;
};

}  // namespace hmoe::detail
