// Finds the largest of the ranks' numbers, asleep for most of the wait.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <utility>

#include <hmoe/detail/comm/agreement.hpp>
#include <hmoe/detail/comm/idle_wait.hpp>

namespace hmoe::detail {

struct idle_wait {
  /// A busy server's ranks arrive within the first yields. After that a request is late by at most a tenth of
  /// the pause before it, and a rank wakes too seldom to use 1% of a core.
  static constexpr backoff pace{
      .yielding = time_span{100e-6}, .sleep_share = 0.1, .longest_sleep = time_span{10e-3}};

  idle_wait(std::unique_ptr<any_transport> world, const exchange_options& options)
      : peers(std::move(world), options.timeout), timeout(options.timeout) {
    agree_on_options(peers, options, {{"what to construct", "a work signal"}});
  }

  checked_transport peers;
  time_span timeout;
  memory_block words{peers.heap(), 2 * sizeof(std::int64_t), "a work signal"};
  message_list messages;
};

HMOE_DETAIL_INLINE std::shared_ptr<idle_wait> make_idle_wait(std::unique_ptr<any_transport> world,
                                                             const exchange_options& options) {
  return std::make_shared<idle_wait>(std::move(world), options);
}

HMOE_DETAIL_INLINE std::int64_t wait_for_work(idle_wait& state, std::int64_t work, time_span longest_idle) {
  checked_transport& peers = state.peers;
  peers.counting_refusal([&] {
    require(work >= 0, "work is ", work, "; it must not be negative.");
    require(longest_idle > time_span::zero(), "longest_idle is ", longest_idle.count(),
            " s; it must be above 0.");
  });
  peers.join();
  peers.begin({.what = operation::wait_for_work});
  std::int64_t* const largest = state.words.data<std::int64_t>();
  std::int64_t* const heard = largest + 1;
  *largest = work;
  // The peers of `gather_bytes`, so that no more connections are opened.
  for (int distance = 1; distance < peers.size(); distance *= 2) {
    peers.set_waits(*largest > 0 ? state.timeout : longest_idle, idle_wait::pace);
    state.messages.clear();
    state.messages.send((peers.rank() + peers.size() - distance) % peers.size(), largest, sizeof work);
    state.messages.receive((peers.rank() + distance) % peers.size(), heard, sizeof work);
    peers.exchange(state.messages);
    *largest = std::max(*largest, *heard);
  }
  return *largest;
}

}  // namespace hmoe::detail
