// The generic steps, on the host.
#pragma once

#include <cstdint>

#include <hmoe/detail/core/serial_steps.hpp>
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

template <class Step>
  requires requires(const Step& step) { run_serially(step); }
void run_step(host_backend& /*backend*/, const Step& step) {
  run_serially(step);
}

template <class Step>
void run_step(host_backend& backend, const limited_step<Step>& step) {
  Step part = step.whole;
  part.size = step.live_size();
  run_step(backend, part);
}

template <class... Steps>
void run(host_backend& backend, const Steps&... steps) {
  (run_step(backend, steps), ...);
}

}  // namespace hmoe::detail
