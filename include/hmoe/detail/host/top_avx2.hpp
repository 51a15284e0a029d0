// Top-k without a branch on the data: find a floor that few keys reach, collect those, and rank them by
// counting.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include <hmoe/detail/host/pack.hpp>
#include <hmoe/detail/host/token_portable.hpp>

#ifdef HMOE_DETAIL_AVX2
#ifdef __NVCC__
#pragma nv_diagnostic push
#pragma nv_diag_suppress 1675  // `GCC unroll` is meant for the host compiler
#endif

namespace hmoe::detail {

/// For each set of lanes, its members in rising order, a byte each.
inline constexpr auto lanes_of_set = [] {
  std::array<std::uint64_t, 1U << pack_lanes> table{};
  for (unsigned set = 0; set < table.size(); ++set) {
    for (int lane = pack_lanes - 1; lane >= 0; --lane) {
      if (((set >> lane) & 1U) != 0) table[set] = (table[set] << 8) | static_cast<unsigned>(lane);
    }
  }
  return table;
}();

/// The keys from `first` on, with `excluded_key` past the row's end.
HMOE_DETAIL_AVX2 inline int_pack keys_from(memory_row<std::int32_t> keys, std::int32_t first) {
  if (first >= keys.size) return excluded_key;
  return where(positions_from(first) < keys.size, int_pack::load(keys.data + first), int_pack(excluded_key));
}

/// Stores that the next loads read. Left to itself, a compiler keeps the lanes in a register and shuffles
/// each one out, which is slower than loading it.
HMOE_DETAIL_AVX2 inline void spill(const int_pack& values, std::int32_t* to) {
  values.store(to);
  asm("" : "+m"(*reinterpret_cast<std::int32_t(*)[pack_lanes]>(to)));
}

/// The `count`-th largest of the maxima of `Packs * 8` columns. At least `count` keys reach it.
template <int Packs>
HMOE_DETAIL_AVX2 std::int32_t floor_of_top(memory_row<std::int32_t> keys, std::int32_t count) {
  constexpr int columns = Packs * pack_lanes;
  const std::int32_t whole = keys.size & -columns;
  int_pack peaks[Packs];
#pragma GCC unroll 4
  for (int p = 0; p < Packs; ++p) peaks[p] = larger(keys_from(keys, whole + p * pack_lanes), nan_key);
#pragma GCC unroll 2
  for (std::int64_t i = 0; i < whole; i += columns) {
#pragma GCC unroll 4
    for (int p = 0; p < Packs; ++p)
      peaks[p] = larger(peaks[p], int_pack::load(keys.data + i + p * pack_lanes));
  }
  std::int32_t listed[columns];
#pragma GCC unroll 4
  for (int p = 0; p < Packs; ++p) spill(peaks[p], &listed[p * pack_lanes]);
  int_pack floor = nan_key;
#pragma GCC unroll 4
  for (int p = 0; p < Packs; ++p) {
    int_pack reaching = columns;
#pragma GCC unroll 16
    for (const std::int32_t other : listed) reaching = reaching + (peaks[p] > other);
    floor = larger(floor, where(reaching > count - 1, peaks[p], floor));
  }
  return max_of_lanes(floor);
}

/// Takes the wanted lanes of one pack after another.
struct position_list {
  std::int32_t* next;
  int_pack start;

  HMOE_DETAIL_AVX2 void append(unsigned set) {
    const __m128i lanes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(&lanes_of_set[set]));
    (int_pack(_mm256_cvtepu8_epi32(lanes)) + start).store(next);
    next += std::popcount(set);
    start = start + pack_lanes;
  }
};

/// Lists the positions of the keys that reach `floor`, and gives their number.
HMOE_DETAIL_AVX2 inline std::int32_t collect(memory_row<std::int32_t> keys, std::int32_t floor,
                                             std::int32_t* found) {
  position_list list{found, 0};
  // Loads may wait until the addresses of earlier stores are known, so a batch is compared before any is
  // stored.
  constexpr int batch = 8;
  std::int32_t i = 0;
  for (; i + batch * pack_lanes <= keys.size; i += batch * pack_lanes) {
    unsigned sets[batch];
#pragma GCC unroll 8
    for (int p = 0; p < batch; ++p)
      sets[p] = (int_pack::load(keys.data + i + p * pack_lanes) > floor - 1).lane_set();
#pragma GCC unroll 8
    for (const unsigned set : sets) list.append(set);
  }
  for (; i < keys.size; i += pack_lanes) list.append((keys_from(keys, i) > floor - 1).lane_set());
  return static_cast<std::int32_t>(list.next - found);
}

/// Replaces each of `Packs * 8` keys by its place in falling order; excluded keys all get the last place.
template <int Packs>
HMOE_DETAIL_AVX2 void rank_by_counting(int_pack (&keys)[Packs]) {
  constexpr int most = Packs * pack_lanes;
  std::int32_t listed[most];
#pragma GCC unroll 4
  for (int p = 0; p < Packs; ++p) spill(keys[p], &listed[p * pack_lanes]);
#pragma GCC unroll 4
  for (int p = 0; p < Packs; ++p) {
    int_pack ahead = 0;
    // A mask is -1, so a key counts as one less against earlier ones, which thereby win ties.
#pragma GCC unroll 32
    for (int other = 0; other < most; ++other) {
      ahead = ahead - (listed[other] > keys[p] + (positions_from(p * pack_lanes) > other));
    }
    keys[p] = where(keys[p] == excluded_key, int_pack(most - 1), ahead);
  }
}

/// For each of the first 8 places, which of up to 16 keys has it. Each key shifts its number into its place's
/// four bits of one word.
template <int Packs>
HMOE_DETAIL_AVX2 int_pack first_eight(int_pack (&keys)[Packs]) {
  rank_by_counting(keys);
  int_pack word = 0;
#pragma GCC unroll 2
  for (int p = 0; p < Packs; ++p)
    word = word | int_pack(_mm256_sllv_epi32(positions_from(p * pack_lanes).bits, (keys[p] << 2).bits));
  word = word | word.swapped<4>();
  word = word | word.swapped<2>();
  word = word | word.swapped<1>();
  return int_pack(_mm256_srlv_epi32(word.bits, (positions_from(0) << 2).bits)) & (2 * pack_lanes - 1);
}

/// The most keys that are ranked by counting, which takes quadratic time.
inline constexpr int most_counted_keys = 4 * pack_lanes;

/// The keys at the found positions from `first` on.
HMOE_DETAIL_AVX2 inline int_pack found_keys(memory_row<std::int32_t> keys, memory_row<std::int32_t> found,
                                            std::int32_t first) {
  const int_pack own = gather_clamped(keys.data, keys.size, int_pack::load(found.data + first));
  return where(positions_from(first) < found.size, own, int_pack(excluded_key));
}

/// As `top_positions`. `best` and `spare` have room for `most_counted_keys`, and `spare` for the row too.
[[gnu::noinline, gnu::flatten]] HMOE_DETAIL_AVX2 inline void top_positions_avx2(memory_row<std::int32_t> keys,
                                                                                std::int32_t count,
                                                                                std::int32_t* best,
                                                                                std::int32_t* spare) {
  if (keys.size <= pack_lanes) {
    int_pack all[]{keys_from(keys, 0)};
    first_eight(all).store(best);
    return;
  }
  // With twice as many columns as choices, about 1.3 keys per choice reach the floor.
  const std::int32_t floor = count <= pack_lanes / 2 ? floor_of_top<1>(keys, count)
                             : count <= pack_lanes   ? floor_of_top<2>(keys, count)
                                                     : floor_of_top<4>(keys, count);
  const memory_row<std::int32_t> found{spare, collect(keys, floor, spare)};
  if (count <= pack_lanes / 2 && found.size <= pack_lanes) {
    int_pack some[]{found_keys(keys, found, 0)};
    gather_clamped(found.data, pack_lanes, first_eight(some)).store(best);
  } else if (count <= pack_lanes && found.size <= 2 * pack_lanes) {
    int_pack some[]{found_keys(keys, found, 0), found_keys(keys, found, pack_lanes)};
    const int_pack order = first_eight(some);
    where(order < pack_lanes, gather_clamped(found.data, pack_lanes, order),
          gather_clamped(found.data + pack_lanes, pack_lanes, order - pack_lanes))
        .store(best);
  } else if (found.size <= most_counted_keys) {
    int_pack some[most_counted_keys / pack_lanes];
    std::int32_t places[most_counted_keys];
    for (int i = 0; i < most_counted_keys; i += pack_lanes) some[i / pack_lanes] = found_keys(keys, found, i);
    rank_by_counting(some);
    for (int i = 0; i < most_counted_keys; i += pack_lanes) some[i / pack_lanes].store(&places[i]);
    for (int i = 0; i < found.size; ++i) best[places[i]] = found.data[i];
  } else {
    top_positions(keys, count, best);
  }
}

}  // namespace hmoe::detail

#ifdef __NVCC__
#pragma nv_diagnostic pop
#endif
#endif
