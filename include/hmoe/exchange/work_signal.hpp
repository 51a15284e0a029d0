/// @file
/// Lets the ranks of a server sleep until there is work.
#pragma once

#include <chrono>
#include <cstdint>
#include <limits>
#include <memory>

#include <hmoe/core/transport.hpp>
#include <hmoe/detail/comm/idle_wait.hpp>
#include <hmoe/exchange/options.hpp>

namespace hmoe {

/// The one wait that needs no deadline. It shares a transport with dispatchers and communicators, whose own
/// deadlines stay as they are, and a failure of any of them poisons all. It uses only host memory.
class work_signal {
 public:
  /// As `longest_idle`: no deadline.
  static constexpr std::chrono::duration<double> forever{std::numeric_limits<double>::infinity()};

  /// Collective and blocking. It reads the timeout and the topology of `options`. The transport must outlive
  /// every call.
  template <hmoe::transport Transport>
  explicit work_signal(Transport& world, const exchange_options& options = {})
      : state_(detail::make_idle_wait(detail::erase(world), options)) {}

  /// Local. Every later call on the moved-from object throws `errc::invalid_argument`.
  work_signal(work_signal&&) noexcept = default;
  /// Local. Takes over the other signal.
  work_signal& operator=(work_signal&&) noexcept = default;
  /// Local.
  ~work_signal() = default;

  /// Collective. Sleeps until every rank has called it, and gives them all the largest `work`: a number of
  /// your choice, or 0 from a rank that has none. It allocates nothing after the first call.
  ///
  /// A rank that knows of no work waits for up to `longest_idle`, and answers roll calls meanwhile. One that
  /// knows of some expects the others to be waiting, so it has the usual timeout, and finds a rank that was
  /// lost.
  std::int64_t wait(std::int64_t work = 0, std::chrono::duration<double> longest_idle = forever) {
    detail::require(state_ != nullptr, "this work_signal was moved from.");
    return detail::wait_for_work(*state_, work, longest_idle);
  }

 private:
  std::shared_ptr<detail::idle_wait> state_;
};

}  // namespace hmoe

#ifndef HMOE_COMPILED
#include <hmoe/detail/comm/idle_wait_impl.hpp>
#endif
