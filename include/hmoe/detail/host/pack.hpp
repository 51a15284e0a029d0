// Eight lanes in an AVX2 register, with the operations of detail/routing/lanes.hpp.
#pragma once

#include <cstdint>
#include <type_traits>

#include <hmoe/detail/host/avx2.hpp>
#include <hmoe/detail/routing/lanes.hpp>

#ifdef HMOE_DETAIL_AVX2
namespace hmoe::detail {

inline constexpr int pack_lanes = 8;

/// `T` is float, int32 or uint32. A comparison gives int32 lanes of all ones or all zeros.
template <class T>
struct pack {
  static constexpr bool is_float = std::is_same_v<T, float>;
  using mask = pack<std::int32_t>;

  __m256i bits;

  HMOE_DETAIL_AVX2 pack() : bits(_mm256_setzero_si256()) {}
  HMOE_DETAIL_AVX2 pack(T value) : bits(_mm256_set1_epi32(bits_as<std::int32_t>(value))) {}
  HMOE_DETAIL_AVX2 explicit pack(__m256i raw) : bits(raw) {}
  HMOE_DETAIL_AVX2 explicit pack(__m256 raw) : bits(_mm256_castps_si256(raw)) {}
  // Written out so that packs are passed in memory: where calls are not inlined, generic code that is
  // compiled without AVX and these functions would otherwise disagree about registers.
  HMOE_DETAIL_AVX2 pack(const pack& other) : bits(other.bits) {}  // NOLINT(modernize-use-equals-default)
  pack& operator=(const pack&) = default;

  HMOE_DETAIL_AVX2 static pack load(const T* from) {
    return pack(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
  }
  HMOE_DETAIL_AVX2 void store(T* to) const { _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), bits); }
  HMOE_DETAIL_AVX2 __m256 floats() const { return _mm256_castsi256_ps(bits); }
  HMOE_DETAIL_AVX2 T first_lane() const {
    return bits_as<T>(_mm_cvtsi128_si32(_mm256_castsi256_si128(bits)));
  }
  /// A mask's lanes as the bits of a number.
  HMOE_DETAIL_AVX2 unsigned lane_set() const { return static_cast<unsigned>(_mm256_movemask_ps(floats())); }

  /// Lane i takes lane i xor `Distance`.
  template <int Distance>
  HMOE_DETAIL_AVX2 pack swapped() const {
    if constexpr (Distance == 4) return pack(_mm256_permute2x128_si256(bits, bits, 1));
    if constexpr (Distance == 2) return pack(_mm256_shuffle_epi32(bits, _MM_SHUFFLE(1, 0, 3, 2)));
    return pack(_mm256_shuffle_epi32(bits, _MM_SHUFFLE(2, 3, 0, 1)));
  }

  HMOE_DETAIL_AVX2 friend pack operator+(const pack& a, const pack& b) {
    return is_float ? pack(_mm256_add_ps(a.floats(), b.floats())) : pack(_mm256_add_epi32(a.bits, b.bits));
  }
  HMOE_DETAIL_AVX2 friend pack operator-(const pack& a, const pack& b) {
    return is_float ? pack(_mm256_sub_ps(a.floats(), b.floats())) : pack(_mm256_sub_epi32(a.bits, b.bits));
  }
  HMOE_DETAIL_AVX2 friend pack operator*(const pack& a, const pack& b) {
    static_assert(!is_float, "use times() or fused()");
    return pack(_mm256_mullo_epi32(a.bits, b.bits));
  }
  HMOE_DETAIL_AVX2 friend pack operator&(const pack& a, const pack& b) {
    return pack(_mm256_and_si256(a.bits, b.bits));
  }
  HMOE_DETAIL_AVX2 friend pack operator|(const pack& a, const pack& b) {
    return pack(_mm256_or_si256(a.bits, b.bits));
  }
  HMOE_DETAIL_AVX2 friend pack operator^(const pack& a, const pack& b) {
    return pack(_mm256_xor_si256(a.bits, b.bits));
  }
  HMOE_DETAIL_AVX2 pack operator<<(int shift) const { return pack(_mm256_slli_epi32(bits, shift)); }
  HMOE_DETAIL_AVX2 pack operator>>(int shift) const {
    return pack(std::is_signed_v<T> ? _mm256_srai_epi32(bits, shift) : _mm256_srli_epi32(bits, shift));
  }

  HMOE_DETAIL_AVX2 friend mask operator==(const pack& a, const pack& b) {
    return is_float ? mask(_mm256_cmp_ps(a.floats(), b.floats(), _CMP_EQ_OQ))
                    : mask(_mm256_cmpeq_epi32(a.bits, b.bits));
  }
  HMOE_DETAIL_AVX2 friend mask operator>(const pack& a, const pack& b) {
    static_assert(std::is_signed_v<T>);
    return is_float ? mask(_mm256_cmp_ps(a.floats(), b.floats(), _CMP_GT_OQ))
                    : mask(_mm256_cmpgt_epi32(a.bits, b.bits));
  }
  HMOE_DETAIL_AVX2 friend mask operator>=(const pack& a, const pack& b) {
    return is_float ? mask(_mm256_cmp_ps(a.floats(), b.floats(), _CMP_GE_OQ)) : (b > a) ^ -1;
  }
  HMOE_DETAIL_AVX2 friend mask operator<(const pack& a, const pack& b) { return b > a; }

  // Like their scalar twins, these give `a` if either is NaN.
  HMOE_DETAIL_AVX2 friend pack larger(const pack& a, const pack& b) {
    return is_float ? pack(_mm256_max_ps(b.floats(), a.floats())) : pack(_mm256_max_epi32(a.bits, b.bits));
  }
  HMOE_DETAIL_AVX2 friend pack smaller(const pack& a, const pack& b) {
    return is_float ? pack(_mm256_min_ps(b.floats(), a.floats())) : pack(_mm256_min_epi32(a.bits, b.bits));
  }
};

using float_pack = pack<float>;
using int_pack = pack<std::int32_t>;

HMOE_DETAIL_AVX2 inline float_pack fused(const float_pack& a, const float_pack& b, const float_pack& c) {
  return float_pack(_mm256_fmadd_ps(a.floats(), b.floats(), c.floats()));
}
HMOE_DETAIL_AVX2 inline float_pack quotient(const float_pack& a, const float_pack& b) {
  return float_pack(_mm256_div_ps(a.floats(), b.floats()));
}
HMOE_DETAIL_AVX2 inline int_pack either_is_nan(const float_pack& a, const float_pack& b) {
  return int_pack(_mm256_cmp_ps(a.floats(), b.floats(), _CMP_UNORD_Q));
}
HMOE_DETAIL_AVX2 inline float_pack square_root(const float_pack& x) {
  return float_pack(_mm256_sqrt_ps(x.floats()));
}
HMOE_DETAIL_AVX2 inline float_pack to_float(const int_pack& x) {
  return float_pack(_mm256_cvtepi32_ps(x.bits));
}
HMOE_DETAIL_AVX2 inline int_pack truncate_to_int(const float_pack& x) {
  return int_pack(_mm256_cvttps_epi32(x.floats()));
}

HMOE_DETAIL_AVX2 inline float_pack where(const int_pack& holds, const float_pack& a, const float_pack& b) {
  return float_pack(_mm256_blendv_ps(b.floats(), a.floats(), holds.floats()));
}
HMOE_DETAIL_AVX2 inline int_pack where(const int_pack& holds, const int_pack& a, const int_pack& b) {
  return int_pack(_mm256_blendv_ps(b.floats(), a.floats(), holds.floats()));
}
// Constants on both sides would convert to either type of pack.
template <class T>
  requires std::is_arithmetic_v<T>
HMOE_DETAIL_AVX2 pack<T> where(const int_pack& holds, T a, T b) {
  return where(holds, pack<T>(a), pack<T>(b));
}

template <class To, class From>
HMOE_DETAIL_AVX2 pack<To> lane_bits(pack<From> x) {
  return pack<To>(x.bits);
}

/// `first`, `first + 1`, and so on.
HMOE_DETAIL_AVX2 inline int_pack positions_from(std::int32_t first) {
  return int_pack(_mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7)) + first;
}

/// A position out of range gives the last element.
template <class T>
HMOE_DETAIL_AVX2 pack<T> gather_clamped(const T* table, std::int32_t size, const int_pack& positions) {
  const __m256i safe = _mm256_min_epu32(positions.bits, _mm256_set1_epi32(size - 1));
  if (size <= pack_lanes) return pack<T>(_mm256_permutevar8x32_epi32(pack<T>::load(table).bits, safe));
  return pack<T>(_mm256_i32gather_epi32(reinterpret_cast<const int*>(table), safe, sizeof(T)));
}

HMOE_DETAIL_AVX2 inline float sum_of_lanes(float_pack x) {
  x = x + x.swapped<4>();
  x = x + x.swapped<2>();
  return (x + x.swapped<1>()).first_lane();
}

template <class T>
HMOE_DETAIL_AVX2 T max_of_lanes(pack<T> x) {
  x = larger(x, x.template swapped<4>());
  x = larger(x, x.template swapped<2>());
  return larger(x, x.template swapped<1>()).first_lane();
}

}  // namespace hmoe::detail
#endif
