/// @file
/// The options and optional outputs of `apply_capacity`.
#pragma once

#include <cstdint>

#include <hmoe/core/view.hpp>

namespace hmoe {

/// Which of an expert's choices stay. Ties go to the earliest token.
enum class keep_order : std::uint8_t {
  token_order,     ///< Those of the earliest tokens.
  choice_order,    ///< All first choices in token order, then all second choices, and so on.
  highest_weight,  ///< Those with the largest weights; NaN ranks last.
};

/// Each expert keeps at most `max(minimum, ceil(tokens * k * factor / experts))` choices. Padding counts
/// among the tokens.
struct capacity_options {
  std::int64_t experts = 0;  ///< Of the whole layer, on all ranks. Required.
  /// An expert's capacity over its even share, taken as the decimal that was written. It may be 0 only if
  /// there is a minimum.
  double factor = 1;
  std::int64_t minimum = 0;                   ///< The least capacity, however small the batch.
  keep_order keep = keep_order::token_order;  ///< Which choices stay when there are too many.
  bool renormalize_after_drop = false;        ///< Divides each token's kept weights by their sum.
};

/// Optional outputs of `apply_capacity`, each `[experts]` in the executor's memory, or empty.
struct capacity_counts {
  vector_view<std::int32_t> requested{};  ///< Each expert's choices before the drop.
  vector_view<std::int32_t> kept{};       ///< Those that stay.
  vector_view<std::int32_t> dropped{};    ///< Those that were dropped.
};

}  // namespace hmoe
