// Arithmetic on one row with AVX2, FMA and F16C.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <type_traits>

#include <hmoe/detail/host/avx2.hpp>
#include <hmoe/detail/host/backend.hpp>
#include <hmoe/detail/host/row_math.hpp>

#ifdef HMOE_DETAIL_AVX2
namespace hmoe::detail::avx2_rows {

inline constexpr std::int64_t floats = sizeof(__m256) / sizeof(float);

HMOE_DETAIL_AVX2 inline __m256 load(const float* from) { return _mm256_loadu_ps(from); }
HMOE_DETAIL_AVX2 inline __m256 load(const float16* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}
HMOE_DETAIL_AVX2 inline __m256 load(const bfloat16* from) {
  return _mm256_castsi256_ps(
      _mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))), 16));
}

inline constexpr int half_bits = 16;
inline constexpr std::int16_t bfloat16_infinity = 0x7f80;

/// Sixteen values, by the parity of their place. For bfloat16 that takes no shuffle.
struct alternate {
  __m256 even, odd;
};

HMOE_DETAIL_AVX2 inline alternate load_alternate(const bfloat16* from) {
  const __m256i pairs = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
  return {_mm256_castsi256_ps(_mm256_slli_epi32(pairs, half_bits)),
          _mm256_castsi256_ps(_mm256_and_si256(pairs, _mm256_set1_epi32(-(1 << half_bits))))};
}
template <class T>
HMOE_DETAIL_AVX2 inline alternate load_alternate(const T* from) {
  constexpr int first_halves = 0x20;
  constexpr int second_halves = 0x31;
  const __m256 low = _mm256_permute2f128_ps(load(from), load(from + floats), first_halves);
  const __m256 high = _mm256_permute2f128_ps(load(from), load(from + floats), second_halves);
  return {_mm256_shuffle_ps(low, high, _MM_SHUFFLE(2, 0, 2, 0)),
          _mm256_shuffle_ps(low, high, _MM_SHUFFLE(3, 1, 3, 1))};
}

HMOE_DETAIL_AVX2 inline __m256i is_nan(__m256 values) {
  return _mm256_castps_si256(_mm256_cmp_ps(values, values, _CMP_UNORD_Q));
}

template <int Shift>
HMOE_DETAIL_AVX2 __m256i shift_to_nearest_even(__m256i bits) {
  const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, Shift), _mm256_set1_epi32(1));
  return _mm256_srli_epi32(
      _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32((1 << (Shift - 1)) - 1)), odd), Shift);
}

HMOE_DETAIL_AVX2 inline __m128i narrow_to_16(__m256i words) {
  return _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
}

/// Which of two NaNs an operation keeps is up to the compiler, so all become the one that a GPU gives.
HMOE_DETAIL_AVX2 inline __m256 with_one_nan(__m256 values) {
  return _mm256_blendv_ps(values, _mm256_set1_ps(failed_value()), _mm256_castsi256_ps(is_nan(values)));
}

HMOE_DETAIL_AVX2 inline void store(float* to, __m256 values) { _mm256_storeu_ps(to, with_one_nan(values)); }
HMOE_DETAIL_AVX2 inline void store(float16* to, __m256 values) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                   _mm256_cvtps_ph(with_one_nan(values), _MM_FROUND_TO_NEAREST_INT));
}
HMOE_DETAIL_AVX2 inline void store(bfloat16* to, __m256 values) {
  const __m256i rounded = shift_to_nearest_even<half_bits>(_mm256_castps_si256(values));
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                   narrow_to_16(_mm256_blendv_epi8(rounded, _mm256_set1_epi32(nan16), is_nan(values))));
}
/// It rounds all sixteen at once. A NaN must be a quiet one, as arithmetic gives.
HMOE_DETAIL_AVX2 inline void store_alternate(bfloat16* to, __m256 even, __m256 odd) {
  constexpr int odd_halves = 0xaa;
  constexpr std::int16_t below_tie = 0x7ffe;  // the average adds 1, and the upper half's last bit another
  const __m256i first = _mm256_castps_si256(even);
  const __m256i second = _mm256_castps_si256(odd);
  const __m256i upper = _mm256_blend_epi16(_mm256_srli_epi32(first, half_bits), second, odd_halves);
  const __m256i lower = _mm256_blend_epi16(first, _mm256_slli_epi32(second, half_bits), odd_halves);
  const __m256i magnitude = _mm256_and_si256(upper, _mm256_set1_epi16(INT16_MAX));
  const __m256i carry = _mm256_srli_epi16(
      _mm256_avg_epu16(lower, _mm256_or_si256(magnitude, _mm256_set1_epi16(below_tie))), half_bits - 1);
  _mm256_storeu_si256(
      reinterpret_cast<__m256i*>(to),
      _mm256_blendv_epi8(_mm256_add_epi16(upper, carry), _mm256_set1_epi16(nan16),
                         _mm256_cmpgt_epi16(magnitude, _mm256_set1_epi16(bfloat16_infinity))));
}

/// For float32 and bfloat16. A NaN must have nothing in its lower half, which rounding could carry out of it.
template <class T>
HMOE_DETAIL_AVX2 inline __m256 rounded_to(__m256 values) {
  if constexpr (std::is_same_v<T, float>) return values;
  return _mm256_castsi256_ps(
      _mm256_slli_epi32(shift_to_nearest_even<half_bits>(_mm256_castps_si256(values)), half_bits));
}

/// `row_lanes` floats. Named, because compilers keep an array in memory unless they unroll its loops.
struct lanes {
  __m256 a, b, c, d;

  HMOE_DETAIL_AVX2 static lanes all(float value) {
    const __m256 same = _mm256_set1_ps(value);
    return {same, same, same, same};
  }
  template <class T>
  HMOE_DETAIL_AVX2 static lanes read(const T* from) {
    return {load(from), load(from + floats), load(from + 2 * floats), load(from + 3 * floats)};
  }
  template <class T>
  HMOE_DETAIL_AVX2 void write(T* to) const {
    store(to, a);
    store(to + floats, b);
    store(to + 2 * floats, c);
    store(to + 3 * floats, d);
  }
  HMOE_DETAIL_AVX2 void add_product(const lanes& x, const lanes& y) {
    a = _mm256_fmadd_ps(x.a, y.a, a);
    b = _mm256_fmadd_ps(x.b, y.b, b);
    c = _mm256_fmadd_ps(x.c, y.c, c);
    d = _mm256_fmadd_ps(x.d, y.d, d);
  }
};
static_assert(sizeof(lanes) == sizeof(lane_sums));

/// As a `portable_block`. With `Alternates`, which is for bfloat16, it keeps the columns by the parity of
/// their place.
template <bool Alternates>
struct block {
  static constexpr int columns = row_lanes;

  lanes sums;

  HMOE_DETAIL_AVX2 void start() { sums = lanes::all(sum_start); }
  template <class T>
  HMOE_DETAIL_AVX2 void add(const T* row, float weight) {
    if constexpr (Alternates) {
      const alternate first = load_alternate(row);
      const alternate second = load_alternate(row + 2 * floats);
      sums.add_product(lanes::all(weight), {first.even, first.odd, second.even, second.odd});
    } else {
      sums.add_product(lanes::all(weight), lanes::read(row));
    }
  }
  template <class T>
  HMOE_DETAIL_AVX2 void close(const block& outer) {
    sums.a = _mm256_add_ps(outer.sums.a, rounded_to<T>(sums.a));
    sums.b = _mm256_add_ps(outer.sums.b, rounded_to<T>(sums.b));
    sums.c = _mm256_add_ps(outer.sums.c, rounded_to<T>(sums.c));
    sums.d = _mm256_add_ps(outer.sums.d, rounded_to<T>(sums.d));
  }
  template <class T>
  HMOE_DETAIL_AVX2 void write(T* to) const {
    if constexpr (Alternates) {
      store_alternate(to, sums.a, sums.b);
      store_alternate(to + 2 * floats, sums.c, sums.d);
    } else {
      sums.write(to);
    }
  }
};

template <class T, class Output>
[[gnu::flatten]] HMOE_DETAIL_AVX2 void sum_rows(std::span<const term> terms, std::int64_t first,
                                                std::int64_t width, Output* output) {
  using narrow = block<std::is_same_v<T, bfloat16>>;
  first = sum_blocks<double_block<narrow>, T>(terms, first, width, output);
  first = sum_blocks<narrow, T>(terms, first, width, output);
  sum_blocks<portable_block<1>, T>(terms, first, width, output);
}

template <class T>
HMOE_DETAIL_AVX2 float dot(const T* a, const T* b, std::int64_t width) {
  lanes sums = lanes::all(0);
  std::int64_t first = 0;
  for (; first + row_lanes <= width; first += row_lanes)
    sums.add_product(lanes::read(a + first), lanes::read(b + first));
  lane_sums so_far;
  sums.write(so_far.data());
  return finish_dot(so_far, a, b, first, width);
}

/// Copies past the cache, which saves reading each destination line first. Follow with `_mm_sfence`.
/// Meanwhile it fetches as many bytes from `coming`.
HMOE_DETAIL_AVX2 inline void stream_copy(std::byte* to, const std::byte* from, std::int64_t bytes,
                                         const std::byte* coming) {
  constexpr std::int64_t line = 2 * sizeof(__m256i);
  std::int64_t done = smaller<std::int64_t>(bytes, -reinterpret_cast<std::intptr_t>(to) & (line - 1));
  std::memcpy(to, from, done);
  for (; done + line <= bytes; done += line) {
    __builtin_prefetch(coming + done, 0, 2);
    const auto* const source = reinterpret_cast<const __m256i*>(from + done);
    auto* const target = reinterpret_cast<__m256i*>(to + done);
    _mm256_stream_si256(target, _mm256_loadu_si256(source));
    _mm256_stream_si256(target + 1, _mm256_loadu_si256(source + 1));
  }
  std::memcpy(to + done, from + done, bytes - done);
}

}  // namespace hmoe::detail::avx2_rows
#endif
