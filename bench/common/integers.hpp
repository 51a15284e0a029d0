// Integer arithmetic for sizes and for synthetic data.
#pragma once

#include <cstdint>

namespace hmoe::bench {

constexpr std::int64_t ceil_div(std::int64_t value, std::int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

/// Folds `value` into a running hash, with SplitMix64's finaliser. The tools' synthetic data comes from it,
/// so a change here changes every workload.
constexpr std::uint64_t mix(std::uint64_t hash, std::uint64_t value) {
  std::uint64_t x = hash * 0x9e3779b97f4a7c15ULL + value + 1;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
  return x ^ (x >> 31);
}

}  // namespace hmoe::bench
