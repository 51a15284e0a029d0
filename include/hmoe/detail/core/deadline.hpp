// Polling with a deadline.
#pragma once

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

#include <hmoe/detail/values/require.hpp>
#include <hmoe/detail/values/timeout.hpp>

namespace hmoe::detail {

inline void check_timeout(time_span timeout) {
  require(timeout > time_span::zero() && timeout <= longest_timeout, "timeout is ", timeout.count(),
          " s; it must be above 0 and at most ", longest_timeout.count(), " s.");
}

class stopwatch {
 public:
  time_span elapsed() const { return std::chrono::steady_clock::now() - start_; }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

/// Times a wait that is polled. Time for which the process was suspended does not count, so that a job that
/// is stopped whole, and continued, does not find its deadlines passed.
class wait_clock {
 public:
  explicit wait_clock(time_span limit)
      : limit_(limit), longest_gap_(std::clamp(limit * share_of_limit, routine_gap, certain_suspension)) {}

  /// Each call counts as a poll.
  time_span elapsed() {
    const auto now = std::chrono::steady_clock::now();
    elapsed_ += std::min<time_span>(now - std::exchange(last_poll_, now), longest_gap_);
    return elapsed_;
  }
  bool expired() { return elapsed() > limit_; }

 private:
  /// A gap between polls counts for at most this much of the limit. It cannot count for nothing, or a
  /// transport whose every poll is slow would have no deadline.
  static constexpr double share_of_limit = 0.25;
  /// Longer than any nap.
  static constexpr time_span routine_gap{0.01};
  /// Longer than a busy machine keeps a thread waiting.
  static constexpr time_span certain_suspension{1};

  time_span limit_;
  time_span longest_gap_;
  time_span elapsed_{0};
  std::chrono::steady_clock::time_point last_poll_ = std::chrono::steady_clock::now();
};

/// Short beside a network's latency under load, long beside a context switch.
inline constexpr std::chrono::microseconds nap{50};

/// Polls gently, where speed does not matter. Returns false if `limit` passed first.
template <class Done>
bool poll_for(time_span limit, const Done& done) {
  // Naps lengthen with the wait, so that a long one costs little work, and ends at most a few percent late.
  constexpr double share_of_wait = 0.03;
  constexpr time_span longest_nap{5e-3};
  for (wait_clock watch(limit); !done();) {
    const time_span elapsed = watch.elapsed();
    if (elapsed > limit) return done();
    std::this_thread::sleep_for(std::clamp<time_span>(elapsed * share_of_wait, nap, longest_nap));
  }
  return true;
}

}  // namespace hmoe::detail
