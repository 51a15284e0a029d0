// How the rivals in plain MPI copy and sum rows. The sum is written so that the compiler vectorises it.
#pragma once

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <array>
#include <cstdint>
#include <cstring>
#include <span>
#include <type_traits>

namespace hmoe::bench {

/// Copies past the cache where the processor can, which saves reading the destination first.
/// `finish_streaming` must follow.
inline void stream_bytes(void* to, const void* from, std::int64_t bytes) {
#ifdef __x86_64__
  constexpr std::int64_t step = sizeof(__m128i);
  if (bytes % step == 0 && reinterpret_cast<std::uintptr_t>(to) % step == 0) {
    for (std::int64_t i = 0; i < bytes / step; ++i)
      _mm_stream_si128(static_cast<__m128i*>(to) + i, _mm_loadu_si128(static_cast<const __m128i*>(from) + i));
    return;
  }
#endif
  std::memcpy(to, from, bytes);
}

inline void finish_streaming() {
#ifdef __x86_64__
  _mm_sfence();
#endif
}

template <class T>
struct weighted_row {
  const T* row;
  float weight;
};

template <class T>
[[gnu::always_inline]] inline void sum_in_blocks(std::span<const weighted_row<T>> terms, std::int64_t width,
                                                 T* output) {
  constexpr std::int64_t block = 64;            // the floats in half of AVX2's registers
  constexpr std::int64_t prefetch_bytes = 512;  // hardware prefetchers lose track of many rows
  const auto sum_block = [&](std::int64_t first, auto count) __attribute__((always_inline)) {
    std::array<float, block> sums{};
    for (const auto [row, weight] : terms) {
      __builtin_prefetch(reinterpret_cast<const char*>(row + first) + prefetch_bytes);
      __builtin_prefetch(reinterpret_cast<const char*>(row + first + block / 2) + prefetch_bytes);
      for (std::int64_t i = 0; i < count; ++i) sums[i] += weight * static_cast<float>(row[first + i]);
    }
    for (std::int64_t i = 0; i < count; ++i) output[first + i] = T(sums[i]);
  };
  std::int64_t first = 0;
  for (; first + block <= width; first += block)
    sum_block(first, std::integral_constant<std::int64_t, block>{});
  if (first < width) sum_block(first, width - first);
}

#ifdef __x86_64__
template <class T>
[[gnu::target("avx2,fma")]] void sum_with_avx2(std::span<const weighted_row<T>> terms, std::int64_t width,
                                               T* output) {
  sum_in_blocks(terms, width, output);
}

template <class T>
[[gnu::target("avx512f,avx512bw,avx512vl,fma")]] void sum_with_avx512(std::span<const weighted_row<T>> terms,
                                                                      std::int64_t width, T* output) {
  sum_in_blocks(terms, width, output);
}
#endif

/// Sums in float32. `output` may be one of the rows.
template <class T>
void weighted_sum(std::span<const weighted_row<T>> terms, std::int64_t width, T* output) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
    return sum_with_avx512(terms, width, output);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    return sum_with_avx2(terms, width, output);
#endif
  sum_in_blocks(terms, width, output);
}

}  // namespace hmoe::bench
