/// @file
/// What gates and losses share: how logits become scores, and what is known about the batch.
#pragma once

#include <cstdint>

#include <hmoe/core/view.hpp>

namespace hmoe {

/// How a token's logits become its experts' scores.
enum class score_function : std::uint8_t {
  softmax,           ///< Over all of a token's logits.
  sigmoid,           ///< Of each logit.
  softmax_of_top_k,  ///< The logits themselves choose; the weights are a softmax over the chosen ones.
  sqrt_softplus,     ///< The square root of each logit's softplus, as in DeepSeek-V4.
};

/// Describes one batch. Give a gate, its losses and their backward passes the same options.
struct route_options {
  /// Optional, `[tokens]`: 0 marks padding, which gets no expert and enters no count, queue or loss.
  vector_view<const std::int32_t> mask{};
  /// Gates draw random numbers only in training. A draw depends on seed, step and global token alone.
  bool training = false;
  std::uint64_t seed = 0;  ///< Of the random draws. Give each layer its own.
  std::uint64_t step = 0;  ///< The training step, so that each step draws other numbers.
  /// Optional, in the executor's memory: added to `step` when the work runs, so that a replayed CUDA graph
  /// draws afresh.
  const std::int64_t* step_offset = nullptr;
  /// The global index of this rank's first token; not negative. Left unset it counts as 0, but a call that
  /// draws random numbers on a communicator of several ranks is then refused, since all would draw alike.
  std::int64_t first_token = unset;

  /// The default of `first_token`.
  static constexpr std::int64_t unset = INT64_MIN;
};

}  // namespace hmoe
