// Measuring time, and polling with a deadline.
#pragma once

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

namespace hmoe::bench {

using time_span = std::chrono::duration<double>;

class stopwatch {
 public:
  time_span elapsed() const { return std::chrono::steady_clock::now() - start_; }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

/// For waits that are not timed: it leaves the core to other ranks, and nobody notices the delay.
inline constexpr time_span untimed_pause{200e-6};

/// Polls `done`, and returns false if `limit` passed first. Between polls it sleeps for `pause`, or only
/// yields if that is zero.
template <class Done>
bool wait_until(time_span limit, const Done& done, time_span pause = {}) {
  // A gap between polls counts for at most a quarter of the limit, so that a job which was suspended goes on.
  // The bounds are longer than any pause, and than a busy machine keeps a thread waiting.
  const time_span longest_gap = std::clamp(limit / 4, time_span(0.01), time_span(1));
  auto last_poll = std::chrono::steady_clock::now();
  for (time_span waited{0}; !done();) {
    const auto now = std::chrono::steady_clock::now();
    waited += std::min<time_span>(now - std::exchange(last_poll, now), longest_gap);
    if (waited > limit) return done();
    if (pause > time_span::zero())
      std::this_thread::sleep_for(pause);
    else
      std::this_thread::yield();
  }
  return true;
}

}  // namespace hmoe::bench
