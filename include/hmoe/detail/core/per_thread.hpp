// State of which each thread that uses an object gets its own.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <utility>

namespace hmoe::detail {

/// Its address names a thread, and cannot come to name another while anyone holds it.
struct thread_identity {
  std::atomic<bool> ended = false;
};

inline const std::shared_ptr<thread_identity>& this_thread_identity() {
  // These two have no destructor, because a user's destructors may still call hmoe after ours has run. The
  // thread then gets a second identity, which never ends.
  thread_local std::shared_ptr<thread_identity>* identity = nullptr;
  thread_local bool exiting = false;
  struct end_on_exit {
    ~end_on_exit() {
      (*identity)->ended = true;
      delete std::exchange(identity, nullptr);
      exiting = true;
    }
  };
  if (identity == nullptr) {
    identity = new std::shared_ptr(std::make_shared<thread_identity>());
    if (!exiting) {
      thread_local const end_on_exit guard;
    }
  }
  return *identity;
}

/// A `State` for each thread, kept until this object ends. A new thread takes over the state of one that has
/// ended, once `state.idle()`, so memory follows the number of threads that are alive together.
template <class State>
class per_thread {
 public:
  per_thread() = default;
  per_thread(const per_thread&) = delete;
  per_thread& operator=(const per_thread&) = delete;
  ~per_thread() {
    for (const entry* next = newest_; next != nullptr;) delete std::exchange(next, next->older);
  }

  /// Only a thread's first call locks or allocates. It may construct a state from the arguments.
  template <class... Arguments>
  State& own(Arguments... arguments) {
    const std::shared_ptr<thread_identity>& caller = this_thread_identity();
    for (entry* next = newest_; next != nullptr; next = next->older) {
      if (next->owner_address == caller.get()) return next->state;
    }
    const std::lock_guard lock(mutex_);
    entry* found = newest_;
    while (found != nullptr && !(found->owner->ended && found->state.idle())) found = found->older;
    if (found == nullptr) newest_ = found = new entry{.state = State(arguments...), .older = newest_};
    found->owner_address = caller.get();
    found->owner = caller;
    return found->state;
  }

 private:
  struct entry {
    State state;
    entry* older;
    std::shared_ptr<thread_identity> owner{};             ///< Guarded by the mutex.
    std::atomic<const thread_identity*> owner_address{};  ///< The same, to read without it.
  };

  std::atomic<entry*> newest_ = nullptr;
  std::mutex mutex_;
};

}  // namespace hmoe::detail
