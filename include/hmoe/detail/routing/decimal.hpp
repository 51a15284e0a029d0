// Factors as the decimals that users wrote, so that 1.1 x 50 is 55 and not a hair more.
#pragma once

#include <array>
#include <charconv>
#include <cstdint>

#include <hmoe/detail/routing/checks.hpp>

namespace hmoe::detail {

__extension__ using wide_unsigned = unsigned __int128;

/// `digits / 10^places`.
struct decimal {
  std::uint64_t digits = 0;
  int places = 0;

  /// `count * this / parts`, exactly, rounded up or down, and at most 2^62.
  HMOE_HOST_DEVICE std::int64_t share_of(std::int64_t count, std::int64_t parts, bool upwards) const {
    wide_unsigned value = wide_unsigned{digits} * static_cast<std::uint64_t>(count);
    // Rounding each of a chain of divisions the same way equals rounding once.
    for (int step = 0; step <= places && value > 0; ++step) {
      const std::uint64_t divisor = step == places ? static_cast<std::uint64_t>(parts) : 10;
      value = (value + (upwards ? divisor - 1 : 0)) / divisor;
    }
    return static_cast<std::int64_t>(smaller(value, wide_unsigned{1} << 62));
  }
};

/// The shortest decimal that reads back as `value`, which is from 0 to 2^20.
template <class Float>
decimal shortest_decimal(Float value) {
  std::array<char, 400> text{};  // a double has at most 324 places
  const char* const end =
      std::to_chars(text.data(), text.data() + text.size(), std::abs(value), std::chars_format::fixed).ptr;
  decimal parsed;
  for (const char* next = text.data(); next != end; ++next) {
    if (*next == '.') {
      parsed.places = static_cast<int>(end - next) - 1;
    } else {
      parsed.digits = parsed.digits * 10 + static_cast<std::uint64_t>(*next - '0');
    }
  }
  return parsed;
}

inline decimal checked_decimal(const char* name, double value, double most = limits::experts) {
  require_between(name, value, 0, most);
  // Nobody writes 13 digits that happen to be a float exactly: that is a short decimal, such as 1.1F,
  // widened.
  constexpr std::uint64_t thirteen_digits = 1'000'000'000'000;
  const decimal written = shortest_decimal(value);
  const auto narrow = static_cast<float>(value);
  return written.digits >= thirteen_digits && narrow == value ? shortest_decimal(narrow) : written;
}

}  // namespace hmoe::detail
