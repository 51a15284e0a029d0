// The default of every timeout, and its limit.
#pragma once

#include <chrono>

namespace hmoe::detail {

using time_span = std::chrono::duration<double>;

/// Long enough for a peer that is compiling or loading a batch; short enough that someone is still watching.
inline constexpr time_span default_timeout{30};

/// A week. Beyond it, nanosecond counts could overflow.
inline constexpr time_span longest_timeout{7 * 24 * 3600};

}  // namespace hmoe::detail
