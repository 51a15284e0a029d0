// Builds messages, and throws them as errors.
#pragma once

#include <exception>
#include <sstream>
#include <string>
#include <string_view>

#include <hmoe/core/error.hpp>

namespace hmoe::bench {

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

/// An exception's text without the library's prefix, to quote inside another message.
inline std::string cause_of(const std::exception& failure) {
  constexpr std::string_view prefix = "hmoe: ";
  const std::string all = failure.what();
  return all.starts_with(prefix) ? all.substr(prefix.size()) : all;
}

/// Bad usage or input: the tool exits with status 2. The parts are taken by value, so that string literals of
/// every length share one instantiation.
template <class... Parts>
[[noreturn]] void refuse(Parts... parts) {
  throw error(errc::invalid_argument, text(parts...));
}

}  // namespace hmoe::bench
