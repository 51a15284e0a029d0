// Tells rows apart by a few of their bytes.
#pragma once

#include <climits>
#include <cstddef>
#include <cstdint>

#include <hmoe/core/view.hpp>
#include <hmoe/detail/values/integer_math.hpp>

namespace hmoe::detail {

/// Mixes so many samples of a row into `hash`. They are evenly spread, from its first value to its last.
template <std::uint32_t Samples>
HMOE_HOST_DEVICE std::uint64_t mix_samples(std::uint64_t hash, const std::byte* row, std::int64_t row_bytes) {
  constexpr std::int64_t widest_element = sizeof(float);
  const std::int64_t bytes = smaller(row_bytes, +widest_element);
  for (std::uint32_t sample = 0; sample < Samples; ++sample) {
    const std::byte* const at = row + (row_bytes - bytes) * sample / (Samples - 1);
    std::uint32_t word = 0;
    for (int i = 0; i < widest_element; ++i)
      word |= i < bytes ? static_cast<std::uint32_t>(at[i]) << (i * CHAR_BIT) : 0;
    hash = mix(hash, word);
  }
  return hash;
}

}  // namespace hmoe::detail
