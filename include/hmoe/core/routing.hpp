/// @file
/// What gates write and plans read.
#pragma once

#include <cstdint>
#include <type_traits>

#include <hmoe/core/view.hpp>

namespace hmoe {

/// The id of a choice that goes nowhere: dropped, padding or unused.
inline constexpr std::int32_t no_expert = -1;

/// Each token's choices of expert, in the executor's memory. `Id` is a 32- or 64-bit integer, const or not.
template <class Id>
struct basic_routing {
  /// `float`, and const if the ids are.
  using weight_type = std::conditional_t<std::is_const_v<Id>, const float, float>;

  matrix_view<Id> ids{};               ///< `[tokens, k]`; `no_expert` for none. A token's ids may repeat.
  matrix_view<weight_type> weights{};  ///< `[tokens, k]`.
  /// Optional: how many leading tokens are real, read when the work runs, so that a CUDA graph can be
  /// replayed with another count. The other tokens are padding.
  const std::int32_t* live_tokens = nullptr;
  /// Optional, and the same on every rank: the most tokens that any has in this step, if that is below the
  /// dispatcher's `max_tokens`. With fixed sizes, the step's messages and inbox are then padded only to this.
  std::int64_t max_tokens = 0;
};

/// The form that gates write.
using routing = basic_routing<std::int32_t>;

}  // namespace hmoe
