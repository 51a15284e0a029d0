// The step from which gates and losses are written once for both executors.
//
// `for_each_token(backend, work, body)` calls `body(token)` for every token: with a warp on a GPU, and with
// vector code on the host. The token makes rows, which are immutable arrays of float or int32. A wide row has
// an element per expert, a short one per choice or group. Functions passed in are generic over lanes.
//
//   load(matrix), store(matrix, wide)           this token's row of a matrix
//   load_logits(matrix), saw_nan()              as `load`, and whether a row so loaded has held a NaN
//   load_experts(pointer), per_expert(value)    a wide row
//   load_choices(pointer), per_choice(value)    a short row of k; store_choices(pointer, short) writes one
//   store_one(pointer, value)                   writes one number
//   map(f, rows...), map_at(f, rows...)         f(values...), or f(position, values...)
//   sum(f, rows...), max(row, floor)            one number; max passes over NaN
//   top(keys, n)                                the positions of the n largest, best first and the lowest on
//                                               a tie; at least n keys must be above `excluded_key`
//   at(short, j), lookup(row, positions)        elements; a position out of range gives the last
//   scatter(positions, values)                  a wide row of sums; a position out of range adds nothing
//   group_best(keys, width), group_sum(wide, width), spread(short, width)
//                                               from runs of `width` experts to one element each, and back
//   tally(first, wide), tally_one(index, n)     adds integers to the work's tallies
//
// Sums have one order everywhere: element i goes to partial sum i mod n, and then the upper half of the
// partial sums is added to the lower until one is left.
#pragma once

#include <cstdint>
#include <type_traits>

#include <hmoe/core/view.hpp>
#include <hmoe/detail/routing/lanes.hpp>
#include <hmoe/detail/values/any_view.hpp>

namespace hmoe::detail {

/// Partial sums of a row: a warp's lanes, or four AVX2 registers.
inline constexpr int row_sum_lanes = 32;
/// Partial sums of a group, and lanes of an AVX2 register.
inline constexpr int group_lanes = 8;
/// Rows of each element type that a body may make for one token. The noisy gate's loss needs the most.
inline constexpr int most_token_rows = 40;

/// A matrix whose element type is a value, so that each gate is compiled once.
struct any_matrix {
  void* data = nullptr;
  std::int64_t stride = 0;
  element_type type = element_type::f32;

  static any_matrix of(const any_view& view) {
    return {const_cast<void*>(view.data), view.stride, view.type};
  }
  any_view view(std::int64_t rows, std::int64_t columns) const {
    if (type == element_type::f32) return matrix_view<float>{row<float>(0), rows, columns, stride};
    if (type == element_type::f16) return matrix_view<float16>{row<float16>(0), rows, columns, stride};
    return matrix_view<bfloat16>{row<bfloat16>(0), rows, columns, stride};
  }

  template <class T>
  HMOE_HOST_DEVICE T* row(std::int64_t index) const {
    return static_cast<T*>(data) + index * stride;
  }
  HMOE_HOST_DEVICE float read(std::int64_t index, std::int64_t column) const {
    if (type == element_type::f32) return row<float>(index)[column];
    return type == element_type::f16 ? static_cast<float>(row<float16>(index)[column])
                                     : static_cast<float>(row<bfloat16>(index)[column]);
  }
  HMOE_HOST_DEVICE void write(std::int64_t index, std::int64_t column, float value) const {
    if (type == element_type::f32) {
      row<float>(index)[column] = value;
    } else if (type == element_type::f16) {
      row<float16>(index)[column] = float16(value);
    } else {
      row<bfloat16>(index)[column] = bfloat16(value);
    }
  }
};

struct token_work {
  std::int64_t tokens = 0;
  std::int32_t experts = 0;
  std::int32_t k = 0;
  std::int32_t longest_short_row = k;
  /// `[tally_stripes(backend), n]`. Each token adds to one stripe, so that few contend for a counter.
  matrix_view<std::int64_t> tallies{};

  /// Elements of each type that one token's rows may take, with room for a vector to run past each end.
  HMOE_HOST_DEVICE std::int64_t arena_size() const {
    return most_token_rows * (round_up(larger(experts, longest_short_row), row_sum_lanes) + row_sum_lanes);
  }
};

template <class T>
struct memory_row {
  using value_type = T;
  T* data;
  std::int32_t size;
};

/// Hands out one token's rows.
class row_arena {
 public:
  HMOE_DETAIL_LANES row_arena(float* floats, std::int32_t* integers) : floats_(floats), integers_(integers) {}

  template <class T>
  HMOE_DETAIL_LANES memory_row<T> take(std::int32_t size) {
    const std::int32_t room = (size + 2 * group_lanes - 1) & -group_lanes;
    if constexpr (std::is_same_v<T, float>) {
      floats_ += room;
      return {floats_ - room, size};
    } else {
      integers_ += room;
      return {integers_ - room, size};
    }
  }

 private:
  float* floats_;
  std::int32_t* integers_;
};

/// The largest and second largest keys: of some lanes, or as short rows with an element per group.
template <class Keys>
struct best_two {
  Keys first;
  Keys second;
};

template <class I>
HMOE_DETAIL_LANES best_two<I> with_best(const best_two<I>& a, const best_two<I>& b) {
  return {larger(a.first, b.first), larger(smaller(a.first, b.first), larger(a.second, b.second))};
}

template <class I>
HMOE_DETAIL_LANES best_two<I> with_best(const best_two<I>& a, const I& key) {
  return {larger(a.first, key), larger(smaller(a.first, key), a.second)};
}

/// Makes `f(values...)` into `f(position, values...)`.
template <class F>
struct without_position {
  const F& f;

  template <class I, class... Values>
  HMOE_DETAIL_LANES auto operator()(const I& /*position*/, const Values&... values) const {
    return f(values...);
  }
};

struct unchanged {
  template <class F>
  HMOE_DETAIL_LANES F operator()(const F& x) const {
    return x;
  }
};

HMOE_DETAIL_LANES std::int32_t clamp_position(std::int32_t position, std::int32_t size) {
  return position >= 0 && position < size ? position : size - 1;
}

}  // namespace hmoe::detail
