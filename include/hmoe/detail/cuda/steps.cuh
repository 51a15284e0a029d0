// Launches the generic steps. A large one gets the whole GPU, and the small ones between those share a
// launch.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <utility>

#include <hmoe/detail/core/steps.hpp>
#include <hmoe/detail/cuda/backend.hpp>
#include <hmoe/detail/kernels/steps.cuh>

namespace hmoe::detail {

/// Up to this many items, one block finishes a step sooner than another launch would start.
inline constexpr std::int64_t largest_chained_step = 2 * std::int64_t{kernels::most_block_threads};
/// A ranking over the whole GPU takes two launches.
inline constexpr std::int64_t largest_chained_ranking = 2 * largest_chained_step;

/// About one block per multiprocessor of a large GPU. It bounds the table of counts per block.
inline constexpr std::int64_t most_ranking_blocks = 128;

template <class Body>
void run_in_grid(cuda_backend& backend, const limited_step<each_step<Body>>& step) {
  const std::int64_t blocks = step.live == nullptr
                                  ? backend.blocks_for(step.size, kernels::step_threads)
                                  : backend.wave_for(step.size, kernels::step_threads, kernels::step_threads);
  backend.launch<&kernels::each_in_grid<Body>>({.blocks = blocks, .threads = kernels::step_threads}, step);
}

template <class Key>
void run_in_grid(cuda_backend& backend, const limited_step<rank_step<Key>>& step) {
  constexpr int threads = kernels::most_block_threads;
  const std::int64_t span = round_up(
      ceil_div(step.size,
               backend.wave_for(std::min(step.size, most_ranking_blocks * threads), threads, threads)),
      threads);
  const launch_shape shape{.blocks = ceil_div(step.size, span), .threads = threads};
  scratch_frame frame(backend.scratch());
  std::int32_t* const block_counts = frame.take<std::int32_t>(shape.blocks * step.whole.bins).data;
  backend.launch<&kernels::rank_within_blocks<Key>>(shape, step, span, block_counts);
  backend.launch<&kernels::rank_across_blocks<Key>>(shape, step, span,
                                                    static_cast<const std::int32_t*>(block_counts));
}

template <class Step>
void run_in_grid(cuda_backend& backend, const Step& step) {
  run_in_grid(backend, limited(step, nullptr));
}

/// The most items of a step that share a block with other steps.
template <class Step>
inline constexpr std::int64_t largest_in_block = INT64_MAX;
template <class Body>
inline constexpr std::int64_t largest_in_block<each_step<Body>> = largest_chained_step;
template <class Key>
inline constexpr std::int64_t largest_in_block<rank_step<Key>> = largest_chained_ranking;
template <class Step>
inline constexpr std::int64_t largest_in_block<limited_step<Step>> = largest_in_block<Step>;

/// The threads that a step can keep busy. A scan or a ranking has its totals to write even if it has no
/// items.
template <class Step>
std::int64_t threads_for(const Step& step) {
  if constexpr (requires { step.whole; })
    return threads_for(step.whole);
  else if constexpr (requires { step.bins; })
    return std::max<std::int64_t>(step.size, step.bins);
  else
    return step.size + (requires { step.sums; } && step.size == 0 ? 1 : 0);
}

inline kernels::step_chain<> chain_of(std::uint32_t /*chosen*/) { return {}; }

/// Those of the steps that have a bit in `chosen`, and anything to do.
template <class First, class... Rest>
kernels::step_chain<First, Rest...> chain_of(std::uint32_t chosen, const First& first, const Rest&... rest) {
  static_assert(sizeof...(Rest) < std::numeric_limits<std::uint32_t>::digits);
  return {first, chosen % 2 != 0 && threads_for(first) > 0, chain_of(chosen / 2, rest...)};
}

template <class Body>
void run(cuda_backend& backend, const each_step<Body>& step) {
  run_in_grid(backend, step);
}

template <class Body>
void run(cuda_backend& backend, const limited_step<each_step<Body>>& step) {
  run_in_grid(backend, step);
}

template <class... Steps>
void run(cuda_backend& backend, const Steps&... steps) {
  std::uint32_t waiting = 0;
  std::int64_t threads = 0;
  const auto launch_waiting = [&] {
    if (threads == 0) return;
    const auto block = static_cast<int>(std::min<std::int64_t>(
        round_up(std::exchange(threads, 0), kernels::warp_size), kernels::most_block_threads));
    backend.launch<&kernels::steps_in_block<kernels::step_chain<Steps...>>>(
        {.threads = block}, chain_of(std::exchange(waiting, 0), steps...));
  };
  int index = 0;
  const auto add = [&]<class Step>(const Step& step) {
    const std::uint32_t bit = 1U << index++;
    if constexpr (largest_in_block<Step> != INT64_MAX) {
      if (step.size > largest_in_block<Step>) {
        launch_waiting();
        return run_in_grid(backend, step);
      }
    }
    waiting |= bit;
    threads = std::max(threads, threads_for(step));
  };
  (add(steps), ...);
  launch_waiting();
}

}  // namespace hmoe::detail
