// Small arithmetic that the host and the GPU share.
#pragma once

#include <concepts>
#include <cstdint>
#include <cstring>

#include <hmoe/core/config.hpp>

namespace hmoe::detail {

// Device code may not call std::min, std::max or std::bit_cast without a compiler flag.
template <class T>
HMOE_HOST_DEVICE constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
HMOE_HOST_DEVICE constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

template <class To, class From>
HMOE_HOST_DEVICE inline To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

HMOE_HOST_DEVICE constexpr std::int64_t ceil_div(std::int64_t value, std::int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

HMOE_HOST_DEVICE constexpr std::int64_t round_up(std::int64_t value, std::int64_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

/// A number above 0 that many indices are divided by. Multiplying by its reciprocal is several times as fast.
class divisor {
 public:
  HMOE_HOST_DEVICE constexpr divisor(std::int64_t value = 1)
      : reciprocal_(value > 1 ? UINT64_MAX / value + 1 : 0), value_(static_cast<std::int32_t>(value)) {}

  HMOE_HOST_DEVICE constexpr operator std::int32_t() const { return value_; }

  /// For an index that is not negative.
  HMOE_HOST_DEVICE std::int64_t into(std::int64_t index) const {
    constexpr int half = 32;
    if (index > UINT32_MAX) return index / value_;
    const auto low = static_cast<std::uint32_t>(index);
    const std::uint64_t high =
        (reciprocal_ >> half) * low + (std::uint64_t{static_cast<std::uint32_t>(reciprocal_)} * low >> half);
    return value_ == 1 ? low : static_cast<std::uint32_t>(high >> half);
  }

 private:
  std::uint64_t reciprocal_;
  std::int32_t value_;
};

/// An index cut in two, as `whole * by + rest`.
struct split_index {
  std::int64_t whole;
  std::int32_t rest;

  HMOE_HOST_DEVICE split_index(std::int64_t index, const divisor& by)
      : whole(by.into(index)), rest(static_cast<std::int32_t>(index - whole * by)) {}
  /// For a number that is seldom divided by.
  HMOE_HOST_DEVICE split_index(std::int64_t index, std::integral auto by)
      : whole(index <= UINT32_MAX ? static_cast<std::uint32_t>(index) / static_cast<std::uint32_t>(by)
                                  : index / by),
        rest(static_cast<std::int32_t>(index - whole * by)) {}
};

/// Where run `part` starts when `total` items form `parts` consecutive runs, the longer ones first.
HMOE_HOST_DEVICE constexpr std::int64_t run_start(std::int64_t total, std::int64_t parts, std::int64_t part) {
  return part * (total / parts) + smaller(part, total % parts);
}

/// Folds `value` into a running hash, with SplitMix64's finaliser.
HMOE_HOST_DEVICE constexpr std::uint64_t mix(std::uint64_t hash, std::uint64_t value) {
  std::uint64_t x = hash * 0x9e3779b97f4a7c15ULL + value + 1;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
  return x ^ (x >> 31);
}

}  // namespace hmoe::detail
