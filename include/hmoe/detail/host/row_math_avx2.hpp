// Arithmetic on one row with AVX2, FMA and F16C.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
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

HMOE_DETAIL_AVX2 inline void store(float* to, __m256 values) { _mm256_storeu_ps(to, values); }
HMOE_DETAIL_AVX2 inline void store(float16* to, __m256 values) {
  const __m256 one_nan = _mm256_castsi256_ps(_mm256_set1_epi32(float_magnitude_mask));
  values = _mm256_blendv_ps(values, one_nan, _mm256_castsi256_ps(is_nan(values)));
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}
/// In the lower half of each word.
HMOE_DETAIL_AVX2 inline __m256i to_bfloat16(__m256 values) {
  const __m256i rounded = shift_to_nearest_even<half_bits>(_mm256_castps_si256(values));
  return _mm256_blendv_epi8(rounded, _mm256_set1_epi32(nan16), is_nan(values));
}
HMOE_DETAIL_AVX2 inline void store(bfloat16* to, __m256 values) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), narrow_to_16(to_bfloat16(values)));
}
HMOE_DETAIL_AVX2 inline void store_alternate(bfloat16* to, __m256 even, __m256 odd) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                      _mm256_or_si256(to_bfloat16(even), _mm256_slli_epi32(to_bfloat16(odd), half_bits)));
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
  /// These two keep the columns in another order.
  HMOE_DETAIL_AVX2 static lanes read_alternate(const bfloat16* from) {
    const alternate first = load_alternate(from);
    const alternate second = load_alternate(from + 2 * floats);
    return {first.even, first.odd, second.even, second.odd};
  }
  HMOE_DETAIL_AVX2 void write_alternate(bfloat16* to) const {
    store_alternate(to, a, b);
    store_alternate(to + 2 * floats, c, d);
  }
  HMOE_DETAIL_AVX2 void add_product(const lanes& x, const lanes& y) {
    a = _mm256_fmadd_ps(x.a, y.a, a);
    b = _mm256_fmadd_ps(x.b, y.b, b);
    c = _mm256_fmadd_ps(x.c, y.c, c);
    d = _mm256_fmadd_ps(x.d, y.d, d);
  }
  /// Adds the values once they have been rounded to `T`.
  template <class T>
  HMOE_DETAIL_AVX2 void add_as(const lanes& x) {
    a = _mm256_add_ps(a, rounded_to<T>(x.a));
    b = _mm256_add_ps(b, rounded_to<T>(x.b));
    c = _mm256_add_ps(c, rounded_to<T>(x.c));
    d = _mm256_add_ps(d, rounded_to<T>(x.d));
  }
};
static_assert(sizeof(lanes) == sizeof(lane_sums));

/// Hardware prefetchers lose track of many streams, and stop at each page's end.
inline constexpr std::int64_t prefetch_bytes = 512;

template <class T, bool Alternate = false>
HMOE_DETAIL_AVX2 inline void add_term(lanes& sums, const term& next, std::int64_t first) {
  const T* const row = reinterpret_cast<const T*>(next.row) + first;
  __builtin_prefetch(reinterpret_cast<const char*>(row) + prefetch_bytes);
  if constexpr (Alternate)
    sums.add_product(lanes::all(next.weight), lanes::read_alternate(row));
  else
    sums.add_product(lanes::all(next.weight), lanes::read(row));
}

template <class T, sum_kind Kind, class Output>
HMOE_DETAIL_AVX2 void sum_rows(const term* terms, int count, std::int64_t width, Output* output) {
  constexpr bool alternates = std::is_same_v<T, bfloat16> && std::is_same_v<Output, bfloat16>;
  std::int64_t first = 0;
  for (; first + row_lanes <= width; first += row_lanes) {
    __builtin_prefetch(reinterpret_cast<const char*>(output + first) + 2 * prefetch_bytes, 1);
    lanes sums = lanes::all(sum_start);
    [[maybe_unused]] lanes total = sums;
    for (int i = 0; i < count; ++i) {
      if (Kind == sum_kind::mixed && terms[i].wide)
        add_term<float>(sums, terms[i], first);
      else
        add_term<T, alternates>(sums, terms[i], first);
      if constexpr (Kind == sum_kind::by_runs) {
        if (!terms[i].ends_run) continue;
        total.add_as<partial_sum<T>>(sums);
        sums = lanes::all(sum_start);
      }
    }
    if constexpr (Kind == sum_kind::by_runs) sums = total;
    if constexpr (alternates)
      sums.write_alternate(output + first);
    else
      sums.write(output + first);
  }
  detail::sum_rows<T, Kind>(terms, count, first, width, output);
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
