// Builds messages, and throws them as errors.
#pragma once

#include <cstdint>
#include <exception>
#include <new>
#include <sstream>
#include <string>

#include <hmoe/core/error.hpp>

namespace hmoe::detail {

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

/// An exception's text without our prefix, to quote inside another message.
inline std::string cause_of(const std::exception& failure) {
  const std::string prefix = "hmoe: ";
  const std::string all = failure.what();
  return all.starts_with(prefix) ? all.substr(prefix.size()) : all;
}

/// Another's exception, such as a transport's or an allocator's, as one of ours.
inline error as_error(const std::exception& failure) {
  if (const auto* const ours = dynamic_cast<const error*>(&failure)) return *ours;
  if (dynamic_cast<const std::bad_alloc*>(&failure) != nullptr)
    return {errc::out_of_memory, "out of host memory."};
  return {errc::backend, cause_of(failure)};
}

// By value, so that string literals of every length share one instantiation.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(errc code, Parts... parts) {
  throw error(code, text(parts...));
}

/// Refuses misuse. The text is only built on failure.
template <class... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) fail(errc::invalid_argument, parts...);
}

inline void require_in_range(const char* name, std::int64_t value, std::int64_t least, std::int64_t most) {
  require(least <= value && value <= most, name, " is ", value, "; it must be from ", least, " to ", most,
          ".");
}

}  // namespace hmoe::detail
