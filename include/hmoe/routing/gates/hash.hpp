/// @file
/// The hash gate, which learns nothing.
#pragma once

#include <cstdint>

#include <hmoe/core/view.hpp>

namespace hmoe::gates {

/// Each choice is a seeded hash of the token's id, or comes from a table; every weight is 1. Only the shape
/// of the logits is used, so their pointer may be null.
struct hash {
  vector_view<const std::int64_t> token_ids{};  ///< `[tokens]`: each token's place in the vocabulary.
  std::uint64_t seed = 0;                       ///< Of the hash. Give each layer its own.
  /// Optional, `[vocabulary, k]`. The host refuses a token id outside it; a GPU gives that token an expert
  /// out of range, which the plan reports.
  matrix_view<const std::int32_t> table{};
};

}  // namespace hmoe::gates
