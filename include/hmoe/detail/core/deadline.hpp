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
  /// Longer than any sleep between polls.
  static constexpr time_span routine_gap{0.01};
  /// Longer than a busy machine keeps a thread waiting.
  static constexpr time_span certain_suspension{1};

  time_span limit_;
  time_span longest_gap_;
  time_span elapsed_{0};
  std::chrono::steady_clock::time_point last_poll_ = std::chrono::steady_clock::now();
};

/// Short beside a network's latency under load, long beside a context switch.
inline constexpr std::chrono::microseconds shortest_sleep{50};

/// How a wait spends the time between polls: it yields at first, and then sleeps for longer and longer.
struct backoff {
  time_span yielding;
  double sleep_share;  // of the time waited so far
  time_span longest_sleep;

  void pause(time_span waited) const {
    if (waited < yielding)
      std::this_thread::yield();
    else
      std::this_thread::sleep_for(std::clamp<time_span>(waited * sleep_share, shortest_sleep, longest_sleep));
  }
};

/// Pauses and polls until `done()`, or gives false once `limit` has passed. `after_poll(waited)` follows each
/// poll that fails.
template <class Done, class AfterPoll>
bool poll_until(time_span limit, const backoff& pace, const Done& done, const AfterPoll& after_poll) {
  wait_clock clock(limit);
  for (time_span waited{0}; waited <= limit;) {
    pace.pause(waited);
    if (done()) return true;
    waited = clock.elapsed();
    after_poll(waited);
  }
  return done();
}

/// For waits whose speed does not matter.
template <class Done>
bool poll_for(time_span limit, const Done& done) {
  // A long wait costs little work, and ends at most a few percent late.
  constexpr backoff gentle{.yielding = time_span{0}, .sleep_share = 0.03, .longest_sleep = time_span{5e-3}};
  return done() || poll_until(limit, gentle, done, [](time_span /*waited*/) {});
}

}  // namespace hmoe::detail
