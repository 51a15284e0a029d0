// What must not carry over into a forked child, which has its parent's memory but none of its other threads,
// and none of its place in MPI or CUDA.
#pragma once

#include <pthread.h>

#include <atomic>
#include <memory>

namespace hmoe::detail {

/// Remembers the process that made it, at the cost of one load.
class process_mark {
 public:
  /// Whether this is a forked child's copy.
  bool inherited() const { return made_after_ != forks_.load(std::memory_order_relaxed); }

 private:
  static int count_forks() {
    [[maybe_unused]] static const int counting = pthread_atfork(nullptr, nullptr, [] { ++forks_; });
    return forks_;
  }

  static inline std::atomic<int> forks_ = 0;
  int made_after_ = count_forks();
};

/// The process's one `T`. It is never destroyed, since the user's static objects may need it at exit. A
/// forked child starts a new one, since a thread that it lacks may hold the old one's locks.
template <class T>
T& process_wide() {
  struct instance {
    T value;
    process_mark process;
    instance* parents = nullptr;  // so that leak checkers still reach it
  };
  static std::atomic<instance*> current = nullptr;
  instance* found = current;
  while (found == nullptr || found->process.inherited()) {
    auto made = std::make_unique<instance>();
    made->parents = found;
    if (current.compare_exchange_strong(found, made.get())) found = made.release();
  }
  return found->value;
}

}  // namespace hmoe::detail
