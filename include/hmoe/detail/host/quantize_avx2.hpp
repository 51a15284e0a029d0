// Quantises whole blocks of finite values with AVX2. The bits are those of the formats' own definitions.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include <hmoe/detail/host/row_math_avx2.hpp>
#include <hmoe/detail/values/formats/nvfp4.hpp>

#ifdef HMOE_DETAIL_AVX2
namespace hmoe::detail::avx2_rows {

HMOE_DETAIL_AVX2 inline __m256i words(std::uint32_t value) {
  return _mm256_set1_epi32(static_cast<int>(value));
}

/// The bits of each block's largest magnitude, with NaN above all else.
template <int Block, class T>
HMOE_DETAIL_AVX2 void block_maxima(const T* values, std::int64_t blocks, std::uint32_t* maxima) {
  for (std::int64_t block = 0; block < blocks; ++block, values += Block) {
    if constexpr (std::is_same_v<T, bfloat16>) {
      __m256i all = _mm256_setzero_si256();
      for (int i = 0; i < Block; i += 2 * floats) {
        const __m256i bits = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(values + i));
        all = _mm256_max_epu16(all, _mm256_and_si256(bits, _mm256_set1_epi16(INT16_MAX)));
      }
      // There is an instruction only for the least of a vector.
      const __m128i half = _mm_max_epu16(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
      const int least = _mm_cvtsi128_si32(_mm_minpos_epu16(_mm_xor_si128(half, _mm_set1_epi16(-1))));
      maxima[block] = ~static_cast<std::uint32_t>(least) << half_bits;
    } else {
      __m256i all = _mm256_setzero_si256();
      for (int i = 0; i < Block; i += floats)
        all = _mm256_max_epu32(
            all, _mm256_and_si256(_mm256_castps_si256(load(values + i)), words(float_magnitude_mask)));
      __m128i half = _mm_max_epu32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
      half = _mm_max_epu32(half, _mm_srli_si128(half, 8));
      maxima[block] = _mm_cvtsi128_si32(_mm_max_epu32(half, _mm_srli_si128(half, 4)));
    }
  }
}

/// Adding the power of two whose last place is the code's makes the hardware do the rounding.
struct rounding {
  __m256 sum;
  __m256 rounder;
};

template <class Code>
HMOE_DETAIL_AVX2 inline rounding round_magnitudes(__m256 values) {
  using format = narrow_format<Code::mantissa, Code::bias>;
  const __m256i magnitude =
      _mm256_min_epu32(_mm256_and_si256(_mm256_castps_si256(values), words(float_magnitude_mask)),
                       _mm256_castps_si256(_mm256_set1_ps(Code::largest)));
  const __m256i binade =
      _mm256_max_epu32(_mm256_and_si256(magnitude, words(float_infinity_bits)), words(format::least_normal));
  const __m256 rounder =
      _mm256_castsi256_ps(_mm256_add_epi32(binade, words(format::dropped_bits << float_mantissa_bits)));
  return {_mm256_add_ps(_mm256_castsi256_ps(magnitude), rounder), rounder};
}

/// A rounded sum has an exponent in its upper half, and the steps within that binade in its lower half.
/// Together they are the code plus a constant, shifted up to end where a bfloat16's mantissa does.
template <class Code>
HMOE_DETAIL_AVX2 inline __m256i shifted_codes(__m256 values) {
  constexpr int shift = narrow_format<Code::mantissa, Code::bias>::dropped_bits - half_bits;
  return _mm256_madd_epi16(_mm256_castps_si256(round_magnitudes<Code>(values).sum),
                           words(1U << half_bits | 1U << shift));
}

/// Sixteen codes of 16 bits, packed within each half of the vector.
template <class Code>
HMOE_DETAIL_AVX2 inline __m256i encode(__m256 first, __m256 second) {
  if constexpr (std::is_same_v<Code, formats::signed_byte>) {
    return _mm256_and_si256(_mm256_packs_epi32(_mm256_cvtps_epi32(first), _mm256_cvtps_epi32(second)),
                            _mm256_set1_epi16(UINT8_MAX));
  } else {
    using format = narrow_format<Code::mantissa, Code::bias>;
    constexpr int code_offset = format::subnormal_rounder >> format::dropped_bits;
    const __m256i shifted = _mm256_packs_epi32(shifted_codes<Code>(first), shifted_codes<Code>(second));
    const __m256i codes = _mm256_sub_epi16(_mm256_srli_epi16(shifted, format::dropped_bits - half_bits),
                                           _mm256_set1_epi16(code_offset));
    const __m256i signs = _mm256_srli_epi16(
        _mm256_packs_epi32(_mm256_castps_si256(first), _mm256_castps_si256(second)), half_bits - 1);
    return _mm256_or_si256(codes, _mm256_slli_epi16(signs, Code::bits - 1));
  }
}

/// A format may scale its leading blocks here, and gives how many it has done.
template <class Format>
std::int64_t scale_blocks(Format /*which*/, const std::uint32_t* /*maxima*/, std::int64_t /*blocks*/,
                          const formats::row_scaling& /*row*/, std::byte* /*scales*/,
                          float* /*multipliers*/) {
  return 0;
}

HMOE_DETAIL_AVX2 inline void store_bytes(std::byte* to, __m256i packed) {
  const __m128i bytes = _mm_packus_epi16(_mm256_castsi256_si128(packed), _mm256_extracti128_si256(packed, 1));
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm_shuffle_epi32(bytes, _MM_SHUFFLE(3, 1, 2, 0)));
}

/// With blocks this short, the scales would take as long as the codes.
HMOE_DETAIL_AVX2 inline std::int64_t scale_blocks(formats::nvfp4 /*which*/, const std::uint32_t* maxima,
                                                  std::int64_t blocks, const formats::row_scaling& row,
                                                  std::byte* scales, float* multipliers) {
  std::int64_t done = 0;
  for (; done + 2 * floats <= blocks; done += 2 * floats) {
    __m256 wanted[2];
    for (std::int64_t half = 0; half < 2; ++half) {
      const auto* const bits = reinterpret_cast<const __m256i*>(maxima + done + half * floats);
      wanted[half] =
          _mm256_mul_ps(_mm256_castsi256_ps(_mm256_loadu_si256(bits)), _mm256_set1_ps(row.multiplier));
      const rounding b = round_magnitudes<formats::e4m3>(wanted[half]);
      const __m256 step = _mm256_mul_ps(_mm256_sub_ps(b.sum, b.rounder), _mm256_set1_ps(row.inverse));
      _mm256_storeu_ps(
          multipliers + done + half * floats,
          _mm256_min_ps(_mm256_div_ps(_mm256_set1_ps(1), step), _mm256_set1_ps(formats::largest_float)));
    }
    store_bytes(scales + done, encode<formats::e4m3>(wanted[0], wanted[1]));
  }
  return done;
}

/// Meanwhile it fetches as many values from `coming`, whose wait would otherwise take as long again.
template <class Code, int Block, class T>
HMOE_DETAIL_AVX2 void encode_blocks(const T* values, const T* coming, std::int64_t blocks,
                                    const float* multipliers, std::byte* codes) {
  constexpr int at_once = 2 * floats;
  for (std::int64_t i = 0; i < blocks * Block; i += at_once, codes += at_once * Code::bits / 8) {
    __builtin_prefetch(coming + i, 0, 2);
    const __m256 multiplier = _mm256_set1_ps(multipliers[static_cast<std::uint64_t>(i) / Block]);
    const auto [even, odd] = load_alternate(values + i);
    const __m256i packed = encode<Code>(_mm256_mul_ps(even, multiplier), _mm256_mul_ps(odd, multiplier));
    // Each half of the vector has four even values' codes, and then four odd ones'.
    const __m128i low = _mm256_castsi256_si128(packed);
    const __m128i high = _mm256_extracti128_si256(packed, 1);
    const __m128i pairs = _mm_or_si128(_mm_unpacklo_epi64(low, high),
                                       _mm_slli_epi16(_mm_unpackhi_epi64(low, high), Code::bits));
    if constexpr (Code::bits == 8)
      _mm_storeu_si128(reinterpret_cast<__m128i*>(codes), pairs);
    else
      _mm_storel_epi64(reinterpret_cast<__m128i*>(codes), _mm_packus_epi16(pairs, pairs));
  }
}

}  // namespace hmoe::detail::avx2_rows
#endif
