// Medians of the slowest rank's times, and progress reports during long runs.
#pragma once

#include <algorithm>
#include <iostream>
#include <numeric>
#include <string>
#include <vector>

#include "common/job.hpp"

namespace hmoe::bench {

inline constexpr double microseconds_per_second = 1e6;

/// Collective. `seconds` has this rank's time for each iteration. Gives microseconds.
inline double median_of_slowest(rank_context& context, const std::vector<double>& seconds) {
  const std::vector<double> all = context.gather(seconds);
  std::vector<double> slowest(seconds.size());
  for (std::size_t i = 0; i < all.size(); ++i)
    slowest[i % seconds.size()] = std::max(slowest[i % seconds.size()], all[i]);
  std::ranges::sort(slowest);
  return (slowest[(slowest.size() - 1) / 2] + slowest[slowest.size() / 2]) / 2 * microseconds_per_second;
}

/// Who goes when in an iteration. Shuffled, alike on every rank, so that none always finds the caches as one
/// other left them.
inline std::vector<std::size_t> turn_order(std::size_t count, int iteration) {
  std::vector<std::size_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](std::size_t which) { return mix(iteration, which); });
  return order;
}

/// Prints to standard error on rank 0, and only when a run has been quiet for a while.
class progress {
 public:
  progress(const rank_context& context, std::string what, std::int64_t steps)
      : prints_(context.rank() == 0), what_(std::move(what)), steps_(steps) {}

  void step() {
    ++done_;
    if (!prints_ || quiet_.elapsed() < interval || done_ == steps_) return;
    quiet_ = {};
    const double left =
        total_.elapsed().count() / static_cast<double>(done_) * static_cast<double>(steps_ - done_);
    std::cerr << text("# ", what_, ": ", done_, " of ", steps_, ", about ",
                      static_cast<std::int64_t>(left) + 1, " s left\n");
  }

 private:
  /// About when a person starts to wonder.
  static constexpr std::chrono::seconds interval{3};

  bool prints_;
  std::string what_;
  std::int64_t steps_;
  std::int64_t done_ = 0;
  stopwatch total_;
  stopwatch quiet_;
};

}  // namespace hmoe::bench
