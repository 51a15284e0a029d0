// How a pipeline cuts a batch into parts.
#pragma once

#include <algorithm>
#include <cstdint>

#include <hmoe/detail/values/integer_math.hpp>

namespace hmoe::detail {

/// How many parts may be on their way out, and how many on their way back, beside the one at work. With one,
/// every part runs at the pace of its slowest rank. Two absorb a slow part; three gain no more.
inline constexpr int parts_in_flight = 2;

/// An input and an output for the part at work, and an inbox for each part that travels.
inline constexpr int inboxes_for_parts = 2 + 2 * parts_in_flight;

/// Nothing hides the first part's way out or the last one's way back, so those two are half the others' size,
/// as far as `most_tokens` in a part allows. Half is what lets the second part arrive while the experts are
/// on the first.
struct part_cuts {
  std::int64_t tokens;
  std::int64_t parts;
  std::int64_t most_tokens;

  std::int64_t start(std::int64_t part) const {
    if (part == 0 || part == parts) return part == 0 ? 0 : tokens;
    if (parts == 2) return tokens / 2;
    const std::int64_t middle = std::min(tokens - ceil_div(tokens, parts - 1), (parts - 2) * most_tokens);
    return (tokens - middle) / 2 + run_start(middle, parts - 2, part - 1);
  }

  template <class View>
  View of(const View& all, std::int64_t part) const {
    return all.slice(start(part), start(part + 1) - start(part));
  }
};

}  // namespace hmoe::detail
