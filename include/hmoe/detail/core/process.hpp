// What must not carry over into a forked child, which has its parent's memory but none of its other threads,
// and none of its place in MPI or CUDA.
#pragma once

#include <pthread.h>

#include <atomic>
#include <memory>

namespace hmoe::detail {

/// Remembers the process that made it, without a system call.
class process_mark {
 public:
  /// Whether this is a forked child's copy.
  bool inherited() const { return made_after_ != forks_->load(std::memory_order_relaxed); }

 private:
  static const std::atomic<int>* count_forks() {
    static std::atomic<int> forks = 0;
    [[maybe_unused]] static const int counting = pthread_atfork(nullptr, nullptr, [] { ++forks; });
    return &forks;
  }

  const std::atomic<int>* forks_ = count_forks();  // each shared library may have its own count
  int made_after_ = *forks_;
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
