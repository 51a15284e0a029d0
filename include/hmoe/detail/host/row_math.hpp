// Arithmetic on one row, in portable code. The AVX2 versions give the same bits, and leave their tails to
// these.
#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include <hmoe/detail/core/rows.hpp>

namespace hmoe::detail {

struct term {
  const std::byte* row;
  float weight;
  bool wide;      // in a mixed sum: float32, among terms of a narrower type
  bool ends_run;  // in a sum by runs
};

/// Independent sums: enough to fill four AVX2 registers, and to let a compiler vectorise the portable loops.
inline constexpr int row_lanes = 32;
using lane_sums = std::array<float, row_lanes>;

template <class T>
void add_term(lane_sums& sums, const term& next, std::int64_t first, std::int64_t lanes) {
  const T* const row = reinterpret_cast<const T*>(next.row) + first;
  for (std::int64_t lane = 0; lane < lanes; ++lane)
    sums[lane] = std::fma(next.weight, static_cast<float>(row[lane]), sums[lane]);
}

/// How a sum treats its terms, which are of type `T`.
enum class sum_kind : std::uint8_t {
  plain,
  mixed,    // some are wide
  by_runs,  // each run is summed apart and rounded, as a partial sum in a message is
};

template <class T>
using partial_sum = std::conditional_t<needs_wide_partial_sums(type_of<T>), float, T>;

template <class T, sum_kind Kind, class Output>
void sum_rows(const term* terms, int count, std::int64_t first, std::int64_t width, Output* output) {
  for (; first < width; first += row_lanes) {
    const std::int64_t lanes = smaller<std::int64_t>(row_lanes, width - first);
    lane_sums sums;
    sums.fill(sum_start);
    [[maybe_unused]] lane_sums total = sums;
    for (int i = 0; i < count; ++i) {
      if (Kind == sum_kind::mixed && terms[i].wide)
        add_term<float>(sums, terms[i], first, lanes);
      else
        add_term<T>(sums, terms[i], first, lanes);
      if (Kind != sum_kind::by_runs || !terms[i].ends_run) continue;
      for (std::int64_t lane = 0; lane < lanes; ++lane)
        total[lane] += static_cast<float>(partial_sum<T>(sums[lane]));
      sums.fill(sum_start);
    }
    for (std::int64_t lane = 0; lane < lanes; ++lane)
      output[first + lane] = Output(Kind == sum_kind::by_runs ? total[lane] : sums[lane]);
  }
}

/// Adds the products from column `first` on to their lanes, and returns the total.
template <class T>
float finish_dot(lane_sums sums, const T* a, const T* b, std::int64_t first, std::int64_t width) {
  for (std::int64_t i = first; i < width; ++i) {
    sums[i % row_lanes] = std::fma(static_cast<float>(a[i]), static_cast<float>(b[i]), sums[i % row_lanes]);
  }
  for (int half = row_lanes / 2; half > 0; half /= 2) {
    for (int lane = 0; lane < half; ++lane) sums[lane] += sums[lane + half];
  }
  return sums[0];
}

}  // namespace hmoe::detail
