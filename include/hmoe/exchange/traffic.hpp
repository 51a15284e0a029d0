/// @file
/// What an exchange sends over each link.
#pragma once

#include <cstdint>
#include <vector>

namespace hmoe {

/// What one rank sends another. The transport's own headers are not counted.
struct link_traffic {
  int from = 0;                   ///< The sending rank.
  int to = 0;                     ///< The receiving rank.
  std::int64_t messages = 0;      ///< Each piece of a message that is cut counts as one.
  std::int64_t bytes = 0;         ///< In those messages.
  std::int64_t window_bytes = 0;  ///< Written or read through shared memory instead.
};

/// What all ranks send in one exchange.
struct traffic {
  std::vector<link_traffic> links{};  ///< The links that carry anything, ordered by sender and then receiver.
  std::int64_t network_messages = 0;  ///< Between nodes, over all links.
  std::int64_t network_bytes = 0;     ///< In those messages.
};

}  // namespace hmoe
