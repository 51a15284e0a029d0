// Arithmetic on one row, in portable code. The vector code gives the same bits, and leaves its tails to this.
#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>
#include <type_traits>

#include <hmoe/detail/core/rows.hpp>

namespace hmoe::detail {

/// A sum may hold partial sums. Each is summed apart and rounded, as it would be in a message.
struct term {
  const std::byte* row;
  float weight;
  bool wide;            // float32, among float16 terms
  std::uint8_t opens;   // the partial sums that start with this term
  std::uint8_t closes;  // and those that end with it

  /// There are no defaults, since clearing a list of terms would take longer than a decoding step's sum.
  static term of(const void* row, float weight, bool wide = false) {
    // Every NaN weight counts as the plain one, as the vector code's rounding needs.
    return {static_cast<const std::byte*>(row),
            std::isnan(weight) ? std::numeric_limits<float>::quiet_NaN() : weight, wide, 0, 0};
  }
};

/// Independent sums: enough to fill four AVX2 registers, and to let a compiler vectorise the portable loops.
inline constexpr int row_lanes = 32;
using lane_sums = std::array<float, row_lanes>;

template <class T>
using partial_sum = std::conditional_t<needs_wide_partial_sums(type_of<T>), float, T>;

/// Hardware prefetchers lose track of many streams, and stop at each page's end.
inline constexpr std::int64_t prefetch_bytes = 1024;

/// The sums of a few columns. The vector code has blocks with the same members.
template <int Columns>
struct portable_block {
  static constexpr int columns = Columns;

  std::array<float, Columns> sums;

  void start() { sums.fill(sum_start); }
  template <class T>
  void add(const T* row, float weight) {
    for (int i = 0; i < Columns; ++i) sums[i] = std::fma(weight, static_cast<float>(row[i]), sums[i]);
  }
  /// Rounds these to `T`, and adds them to `outer`'s.
  template <class T>
  void close(const portable_block& outer) {
    for (int i = 0; i < Columns; ++i) sums[i] = outer.sums[i] + static_cast<float>(T(sums[i]));
  }
  template <class T>
  void write(T* to) const {
    for (int i = 0; i < Columns; ++i) to[i] = T(std::isnan(sums[i]) ? failed_value() : sums[i]);
  }
};

/// Two blocks side by side. More registers hide a multiply-add's latency, and share the work of finding a
/// term.
template <class Half>
struct double_block {
  static constexpr int columns = 2 * Half::columns;

  Half low, high;

  void start() {
    low.start();
    high.start();
  }
  template <class T>
  void add(const T* row, float weight) {
    low.add(row, weight);
    high.add(row + Half::columns, weight);
  }
  template <class T>
  void close(const double_block& outer) {
    low.template close<T>(outer.low);
    high.template close<T>(outer.high);
  }
  template <class T>
  void write(T* to) const {
    low.write(to);
    high.write(to + Half::columns);
  }
};

template <int Columns, bool Writes, class T>
[[gnu::always_inline]] inline void prefetch_ahead(const T* values) {
  constexpr std::size_t line = 64;
  for (std::size_t byte = 0; byte + line <= Columns * sizeof(T); byte += line)
    __builtin_prefetch(reinterpret_cast<const char*>(values) + byte + (Writes ? 2 : 1) * prefetch_bytes,
                       Writes);
}

/// Sums as many whole blocks as there are from column `first` on, and gives the column after them. Vector
/// code calls it from a flattened function, so that all of it takes that function's instruction set.
template <class Block, class T, class Output>
[[gnu::always_inline]] inline std::int64_t sum_blocks(std::span<const term> terms, std::int64_t first,
                                                      std::int64_t width, Output* output) {
  for (; width - first >= Block::columns; first += Block::columns) {
    prefetch_ahead<Block::columns, true>(output + first);
    std::array<Block, gather_job::most_nested> open;
    Block* outer = open.data();
    Block sums;
    sums.start();
    for (const term& next : terms) {
      for (int n = 0; n < next.opens; ++n) {
        *outer++ = sums;
        sums.start();
      }
      if (needs_wide_partial_sums(type_of<T>) && next.wide) {
        const auto* const row = reinterpret_cast<const partial_sum<T>*>(next.row) + first;
        prefetch_ahead<Block::columns, false>(row);
        sums.add(row, next.weight);
      } else {
        const auto* const row = reinterpret_cast<const T*>(next.row) + first;
        prefetch_ahead<Block::columns, false>(row);
        sums.add(row, next.weight);
      }
      for (int n = 0; n < next.closes; ++n) sums.template close<partial_sum<T>>(*--outer);
    }
    sums.write(output + first);
  }
  return first;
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
  return std::isnan(sums[0]) ? failed_value() : sums[0];
}

}  // namespace hmoe::detail
