// Sums of bfloat16 rows with AVX-512. With AVX2, widening and rounding them takes longer than reading them.
#pragma once

#include <concepts>
#include <cstdint>
#include <span>

#include <hmoe/detail/host/row_math_avx2.hpp>

#ifdef HMOE_DETAIL_AVX2
#define HMOE_DETAIL_AVX512 __attribute__((target("avx512f,avx512bw,prfchw")))

namespace hmoe::detail::avx512_rows {

using avx2_rows::half_bits;
using words [[gnu::vector_size(sizeof(__m512))]] = std::uint32_t;

/// As a `portable_block`. It keeps the columns by the parity of their place.
struct block {
  static constexpr int columns = sizeof(__m512) / sizeof(bfloat16);
  static constexpr std::uint32_t upper_half = ~0U << half_bits;

  __m512 even, odd;

  /// In the upper half of each word. A NaN must have nothing in its lower half.
  HMOE_DETAIL_AVX512 static words rounded(__m512 values) {
    const auto bits = reinterpret_cast<words>(values);
    constexpr std::uint32_t half = 1U << (half_bits - 1);
    return (bits & (2 * half)) != 0 ? bits + half : bits + (half - 1);
  }

  HMOE_DETAIL_AVX512 void start() { even = odd = _mm512_set1_ps(sum_start); }
  HMOE_DETAIL_AVX512 void add(const bfloat16* row, float weight) {
    const auto pairs = reinterpret_cast<words>(_mm512_loadu_si512(row));
    even = _mm512_fmadd_ps(_mm512_set1_ps(weight), reinterpret_cast<__m512>(pairs << half_bits), even);
    odd = _mm512_fmadd_ps(_mm512_set1_ps(weight), reinterpret_cast<__m512>(pairs & upper_half), odd);
  }
  template <std::same_as<bfloat16>>
  HMOE_DETAIL_AVX512 void close(const block& outer) {
    even = outer.even + reinterpret_cast<__m512>(rounded(even) & upper_half);
    odd = outer.odd + reinterpret_cast<__m512>(rounded(odd) & upper_half);
  }
  HMOE_DETAIL_AVX512 void write(bfloat16* to) const {
    const auto pairs = reinterpret_cast<__m512i>(rounded(even) >> half_bits | (rounded(odd) & upper_half));
    const __mmask32 nans = _mm512_cmpgt_epi16_mask(pairs & _mm512_set1_epi16(INT16_MAX),
                                                   _mm512_set1_epi16(avx2_rows::bfloat16_infinity));
    _mm512_storeu_si512(to, _mm512_mask_mov_epi16(pairs, nans, _mm512_set1_epi16(nan16)));
  }
};

/// Gives the first column that it has left.
[[gnu::flatten]] HMOE_DETAIL_AVX512 inline std::int64_t sum_rows(std::span<const term> terms,
                                                                 std::int64_t width, bfloat16* output) {
  return sum_blocks<double_block<double_block<block>>, bfloat16>(terms, 0, width, output);
}

}  // namespace hmoe::detail::avx512_rows
#endif
