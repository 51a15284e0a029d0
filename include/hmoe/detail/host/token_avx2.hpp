// The token of detail/routing/token.hpp in AVX2. Lanes past a row's end hold anything, and are masked where
// lanes meet.
#pragma once

#include <cstdint>

#include <hmoe/detail/host/pack.hpp>
#include <hmoe/detail/host/token_portable.hpp>
#include <hmoe/detail/host/top_avx2.hpp>

#ifdef HMOE_DETAIL_AVX2
namespace hmoe::detail {

/// A row's 32 partial sums. The registers take turns by rotating, which the total cannot tell from standing
/// still.
struct partial_sums {
  float_pack a;
  float_pack b;
  float_pack c;
  float_pack d;

  HMOE_DETAIL_AVX2 void add(const float_pack& terms) {
    const float_pack next = a + terms;
    a = b;
    b = c;
    c = d;
    d = next;
  }
  HMOE_DETAIL_AVX2 float total() const { return sum_of_lanes((a + c) + (b + d)); }
};

class avx2_token : public portable_token {
 public:
  using portable_token::portable_token;

  HMOE_DETAIL_AVX2 floats load(const any_matrix& matrix) {
    prefetch_next_row(matrix);
    if (matrix.type == element_type::f32) return load_experts(matrix.row<const float>(index()));
    const floats row = take<float>(experts());
    const auto* const from = matrix.row<const std::uint16_t>(index());
    std::int32_t e = 0;
    for (; e + pack_lanes <= row.size; e += pack_lanes) {
      const __m128i narrow = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + e));
      const float_pack wide = matrix.type == element_type::f16
                                  ? float_pack(_mm256_cvtph_ps(narrow))
                                  : float_pack(_mm256_cvtepu16_epi32(narrow)) << 16;
      wide.store(row.data + e);
    }
    for (; e < row.size; ++e) row.data[e] = matrix.read(index(), e);
    return row;
  }
  HMOE_DETAIL_AVX2 floats load_logits(const any_matrix& matrix) {
    const floats row = load(matrix);
    int_pack found;
    std::int32_t e = 0;
    for (; e + 2 * pack_lanes <= row.size; e += 2 * pack_lanes)
      found = found | either_is_nan(from(row, e), from(row, e + pack_lanes));
    for (; e < row.size; e += pack_lanes)
      found = found | either_is_nan(within(from(row, e), row.size - e, 0.0F), 0.0F);
    note_nan(found.lane_set() != 0);
    return row;
  }
  template <class T>
  HMOE_DETAIL_AVX2 memory_row<T> load_experts(const T* from) {
    // Whole packs are read where they lie; no row is written once it is made.
    if (experts() % pack_lanes == 0) return {const_cast<T*>(from), experts()};
    return portable_token::load_experts(from);
  }
  template <class T>
  HMOE_DETAIL_AVX2 void store_choices(T* to, memory_row<T> row) const {
    std::int32_t j = 0;
    for (; j + pack_lanes <= k(); j += pack_lanes) pack<T>::load(row.data + j).store(to + j);
    for (int lane = 0; lane < pack_lanes && j + lane < k(); ++lane) to[j + lane] = row.data[j + lane];
  }

  template <class F, class Row, class... Rows>
  [[gnu::flatten]] HMOE_DETAIL_AVX2 auto map_at(const F& f, Row row, Rows... rows) {
    const auto made = take<decltype(f(0, *row.data, *rows.data...))>(row.size);
    const F local = f;  // a copy cannot alias the stores
    int_pack positions = positions_from(0);
    for (std::int32_t i = 0; i < row.size; i += pack_lanes, positions = positions + pack_lanes) {
      local(positions, from(row, i), from(rows, i)...).store(made.data + i);
    }
    return made;
  }
  template <class F, class Row, class... Rows>
  [[gnu::flatten]] HMOE_DETAIL_AVX2 auto map(const F& f, Row row, Rows... rows) {
    const auto made = take<decltype(f(*row.data, *rows.data...))>(row.size);
    const F local = f;
    for (std::int32_t i = 0; i < row.size; i += pack_lanes)
      local(from(row, i), from(rows, i)...).store(made.data + i);
    return made;
  }
  template <class F, class Row, class... Rows>
  [[gnu::flatten]] HMOE_DETAIL_AVX2 static float sum(const F& f, Row row, Rows... rows) {
    partial_sums sums;
    std::int32_t i = 0;
    for (; i + pack_lanes <= row.size; i += pack_lanes) sums.add(f(from(row, i), from(rows, i)...));
    if (i < row.size) sums.add(within(f(from(row, i), from(rows, i)...), row.size - i, 0.0F));
    return sums.total();
  }
  template <class T>
  HMOE_DETAIL_AVX2 static T max(memory_row<T> row, T floor) {
    pack<T> even = floor;
    pack<T> odd = floor;
    std::int32_t i = 0;
    for (; i + 2 * pack_lanes <= row.size; i += 2 * pack_lanes) {
      even = larger(even, from(row, i));
      odd = larger(odd, from(row, i + pack_lanes));
    }
    for (; i < row.size; i += pack_lanes) even = larger(even, within(from(row, i), row.size - i, floor));
    return max_of_lanes(larger(even, odd));
  }

  HMOE_DETAIL_AVX2 integers top(integers keys, std::int32_t count) {
    std::int32_t* const best = take<std::int32_t>(larger(count, most_counted_keys)).data;
    top_positions_avx2(keys, count, best, take<std::int32_t>(larger(keys.size, most_counted_keys)).data);
    return {best, count};
  }
  template <class T>
  HMOE_DETAIL_AVX2 memory_row<T> lookup(memory_row<T> table, integers positions) {
    const auto made = take<T>(positions.size);
    for (std::int32_t i = 0; i < made.size; i += pack_lanes) {
      gather_clamped(table.data, table.size, from(positions, i)).store(made.data + i);
    }
    return made;
  }

  HMOE_DETAIL_AVX2 best_two<integers> group_best(integers keys, std::int32_t width) {
    const std::int32_t groups = keys.size / width;
    const best_two<integers> rows{take<std::int32_t>(groups), take<std::int32_t>(groups)};
    for (std::int32_t group = 0; group < groups; ++group) {
      best_two<int_pack> best{excluded_key, excluded_key};
      for (std::int32_t i = 0; i < width; i += pack_lanes) {
        best = with_best(best, group_pack(keys, group * width + i, width - i, excluded_key));
      }
      best = merged_across<1>(merged_across<2>(merged_across<4>(best)));
      rows.first.data[group] = best.first.first_lane();
      rows.second.data[group] = best.second.first_lane();
    }
    return rows;
  }
  HMOE_DETAIL_AVX2 floats group_sum(floats row, std::int32_t width) {
    const floats sums = take<float>(row.size / width);
    for (std::int32_t group = 0; group < sums.size; ++group) {
      float_pack total;
      for (std::int32_t i = 0; i < width; i += pack_lanes)
        total = total + group_pack(row, group * width + i, width - i, 0.0F);
      sums.data[group] = sum_of_lanes(total);
    }
    return sums;
  }
  template <class T>
  HMOE_DETAIL_AVX2 memory_row<T> spread(memory_row<T> groups, std::int32_t width) {
    const auto made = take<T>(experts());
    for (std::int32_t group = 0; group < groups.size; ++group) {
      const pack<T> value = groups.data[group];
      // What runs past a group's end is overwritten by the next group.
      for (std::int32_t i = 0; i < width; i += pack_lanes) value.store(made.data + (group * width + i));
    }
    return made;
  }

 private:
  /// A row is read in one burst and then worked on, which the hardware's prefetcher does not keep up with.
  void prefetch_next_row(const any_matrix& matrix) const {
    constexpr std::int64_t cache_line = 64;
    const std::int64_t size = size_of(matrix.type);
    // An integer, since there may be no next row to point at.
    const std::uintptr_t next =
        reinterpret_cast<std::uintptr_t>(matrix.data) + (index() + 1) * matrix.stride * size;
    for (std::int64_t byte = 0; byte < experts() * size; byte += cache_line) {
      __builtin_prefetch(reinterpret_cast<const void*>(next + byte));  // NOLINT(performance-no-int-to-ptr)
    }
  }

  template <class T>
  HMOE_DETAIL_AVX2 static pack<T> from(memory_row<T> row, std::int32_t first) {
    return pack<T>::load(row.data + first);
  }

  /// Replaces all but the first `count` lanes.
  template <class T>
  HMOE_DETAIL_AVX2 static pack<T> within(const pack<T>& values, std::int32_t count, T neutral) {
    return where(positions_from(0) < count, values, pack<T>(neutral));
  }

  /// A group need not start on a whole pack, so its last load must not run past a row that lies in place.
  template <class T>
  HMOE_DETAIL_AVX2 static pack<T> group_pack(memory_row<T> row, std::int32_t first, std::int32_t count,
                                             T neutral) {
    if (count >= pack_lanes) return from(row, first);
    const int_pack wanted = positions_from(0) < count;
    const pack<T> values(_mm256_maskload_epi32(reinterpret_cast<const int*>(row.data + first), wanted.bits));
    return where(wanted, values, pack<T>(neutral));
  }

  template <int Distance>
  HMOE_DETAIL_AVX2 static best_two<int_pack> merged_across(const best_two<int_pack>& best) {
    return with_best(best,
                     best_two<int_pack>{best.first.swapped<Distance>(), best.second.swapped<Distance>()});
  }
};

}  // namespace hmoe::detail
#endif
