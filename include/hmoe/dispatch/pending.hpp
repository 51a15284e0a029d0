/// @file
/// A split call that has begun.
#pragma once

#include <memory>
#include <type_traits>
#include <utility>

#include <hmoe/core/executor.hpp>
#include <hmoe/detail/dispatch/calls/engine.hpp>

namespace hmoe {

/// A split call that has begun. Its views must stay alive and untouched until `wait`. `T` is the inbox's
/// element type, or void, and `Inbox` is its kind.
template <executor Executor, class T = void,
          class Inbox = std::conditional_t<std::is_void_v<T>, void, inbox<T>>>
class pending {
  using engine_type = detail::dispatch_engine<typename Executor::backend_type>;

 public:
  /// Nothing, to assign to.
  pending() = default;
  /// @private
  pending(std::shared_ptr<engine_type> engine, detail::call_result begun)
      : engine_(std::move(engine)), call_(std::move(begun)) {}

  /// Takes the call over from `other`.
  pending(pending&& other) noexcept { *this = std::move(other); }
  /// Waits for its own call as the destructor does, and then takes the call over from `other`.
  pending& operator=(pending&& other) noexcept {
    if (this == &other) return *this;
    finish_quietly();
    engine_ = std::move(other.engine_);
    call_ = std::move(other.call_);
    return *this;
  }
  /// Waits, if `wait` was not called. A failure then shows in the dispatcher's next call, or if it
  /// leaves the dispatcher usable, in `status()`.
  ~pending() { finish_quietly(); }

  /// Ends the call, and gives its inbox if it has one. On the host it blocks, with the deadline; on a
  /// GPU it makes the executor's stream wait. A second `wait` throws.
  auto wait() {
    if (!engine_)
      detail::fail(errc::invalid_argument,
                   "this split call was already waited for, was moved from, or never began.");
    detail::call_result ended = std::move(call_);
    std::exchange(engine_, nullptr)->wait(ended);
    if constexpr (!std::is_void_v<T>) return Inbox(std::move(ended).arrivals<T>());
  }

 private:
  void finish_quietly() noexcept {
    try {
      if (engine_) std::exchange(engine_, nullptr)->wait_unseen(std::exchange(call_, {}));
    } catch (...) {  // NOLINT(bugprone-empty-catch): the dispatcher is poisoned, and says why
    }
  }

  std::shared_ptr<engine_type> engine_;  // null once it has been waited for
  detail::call_result call_;
};

}  // namespace hmoe
