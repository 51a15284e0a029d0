// Launches the generic steps.
#pragma once

#include <algorithm>
#include <cstdint>

#include <hmoe/detail/core/steps.hpp>
#include <hmoe/detail/cuda/backend.hpp>
#include <hmoe/detail/kernels/steps.cuh>

namespace hmoe::detail {

/// Up to this many items, one block finishes a step sooner than another launch would start.
inline constexpr std::int64_t largest_chained_step = 2 * std::int64_t{kernels::rank_tile};

/// About one block per multiprocessor of a large GPU. It bounds the table of counts per block.
inline constexpr std::int64_t most_ranking_blocks = 128;

template <class... Steps>
void run_in_one_block(cuda_backend& backend, const Steps&... steps) {
  backend.launch<&kernels::steps_in_block<Steps...>>({.threads = kernels::step_threads}, steps...);
}

template <class Body>
void run_step(cuda_backend& backend, const each_step<Body>& step) {
  backend.launch<&kernels::each_in_grid<Body>>(
      {.blocks = backend.blocks_for(step.size, kernels::step_threads), .threads = kernels::step_threads},
      step);
}

template <class Value>
void run_step(cuda_backend& backend, const scan_step<Value>& step) {
  run_in_one_block(backend, step);
}

template <class Key>
void run_step(cuda_backend& backend, const rank_step<Key>& step) {
  using namespace kernels;
  const std::int64_t span =
      round_up(std::max<std::int64_t>(1, ceil_div(step.size, most_ranking_blocks)), rank_tile);
  if (step.size <= span) {
    backend.launch<&rank_within_blocks<Key>>({.threads = step_threads}, step, span, step.counts);
    return;
  }
  const std::int64_t blocks = ceil_div(step.size, span);
  scratch_frame frame(backend.scratch());
  std::int32_t* const block_counts = frame.take<std::int32_t>(blocks * step.bins).data;
  backend.launch<&rank_within_blocks<Key>>({.blocks = blocks, .threads = step_threads}, step, span,
                                           block_counts);
  backend.launch<&sum_over_blocks<std::int32_t>>(
      {.blocks = backend.blocks_for(step.bins, step_threads / warp_size), .threads = step_threads},
      block_counts, blocks, step.bins, step.counts);
  run_step(backend, each(step.size, add_block_start<Key>{step, span, block_counts}));
}

template <class Step>
void run_step(cuda_backend& backend, const limited_step<Step>& step) {
  run_step(backend, step.whole);
}

template <class... Steps>
void run(cuda_backend& backend, const Steps&... steps) {
  if constexpr (sizeof...(Steps) > 1) {
    if (((steps.size <= largest_chained_step) && ...)) {
      run_in_one_block(backend, steps...);
      return;
    }
  }
  (run_step(backend, steps), ...);
}

}  // namespace hmoe::detail
