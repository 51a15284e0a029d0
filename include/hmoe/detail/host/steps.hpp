// The generic steps, on the host.
#pragma once

#include <algorithm>
#include <cstdint>

#include <hmoe/detail/core/steps.hpp>
#include <hmoe/detail/host/parallel.hpp>

namespace hmoe::detail {

/// Fewer items than this finish before another thread wakes.
inline constexpr std::int64_t host_step_grain = 2048;

template <class Body>
void run_step(host_backend& backend, const each_step<Body>& step) {
  parallel_runs(backend, step.size, host_step_grain, [&step](std::int64_t first, std::int64_t last) {
    const Body body = step.body;  // a local copy cannot alias what it writes
    for (std::int64_t i = first; i < last; ++i) body(i);
  });
}

template <class Value>
void run_step(host_backend& /*backend*/, const scan_step<Value> step) {
  std::int32_t sum = 0;
  for (std::int64_t i = 0; i < step.size; ++i) {
    const std::int32_t value = step.value(i);
    step.sums[i] = sum;
    sum = saturating_add{}(sum, value);
  }
  step.sums[step.size] = sum;
}

template <class Key>
void run_step(host_backend& /*backend*/, const rank_step<Key> step) {
  std::fill_n(step.counts, step.bins, 0);
  for (std::int64_t i = 0; i < step.size; ++i) {
    const std::int32_t key = step.key(i);
    if (key >= 0) step.ordinals[i] = step.counts[key]++;
  }
}

template <class Step>
void run_step(host_backend& backend, const limited_step<Step>& step) {
  run_step(backend, step.live_part());
}

template <class... Steps>
void run(host_backend& backend, const Steps&... steps) {
  (run_step(backend, steps), ...);
}

/// The host has no launches to save.
template <class... Steps>
void run_in_one_block(host_backend& backend, const Steps&... steps) {
  run(backend, steps...);
}

}  // namespace hmoe::detail
