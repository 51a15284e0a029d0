/// @file
/// A split call that has begun.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <type_traits>
#include <utility>

#include <hmoe/core/executor.hpp>
#include <hmoe/detail/dispatch/call_builder.hpp>

namespace hmoe {

/// The call's views must stay alive and untouched until `wait`. `T` is the inbox's element type, or void.
template <executor Executor, class T = void>
class pending {
  using backend_type = typename Executor::backend_type;

 public:
  /// Nothing, to assign to.
  pending() = default;
  /// @private
  pending(std::shared_ptr<detail::engine<backend_type>> core, const detail::request<backend_type>& asked)
      : core_(std::move(core)), request_(asked), ticket_(core_->submit(asked.job())) {}

  pending(pending&& other) noexcept { *this = std::move(other); }
  pending& operator=(pending&& other) noexcept {
    if (this == &other) return *this;
    finish_quietly();
    core_ = std::move(other.core_);
    request_ = std::exchange(other.request_, std::nullopt);
    ticket_ = other.ticket_;
    return *this;
  }
  /// Waits, if `wait` was not called. A failure then shows in the dispatcher's next call.
  ~pending() { finish_quietly(); }

  /// Once. On the host it blocks, with the deadline; on a GPU it makes the executor's stream wait.
  auto wait() {
    if (!request_)
      detail::fail(errc::invalid_argument,
                   "this split call was already waited for, was moved from, or never began.");
    const detail::request<backend_type> asked = *std::move(request_);
    request_.reset();
    std::exchange(core_, nullptr)->wait(ticket_);
    if constexpr (!std::is_void_v<T>) return asked.template arrivals<T>();
  }

 private:
  void finish_quietly() noexcept {
    try {
      if (request_) wait();
    } catch (...) {  // NOLINT(bugprone-empty-catch): the dispatcher is poisoned, and says why
    }
  }

  std::shared_ptr<detail::engine<backend_type>> core_;
  std::optional<detail::request<backend_type>> request_;
  std::uint64_t ticket_ = 0;
};

}  // namespace hmoe
