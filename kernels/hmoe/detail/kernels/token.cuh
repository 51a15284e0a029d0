// The token of detail/routing/token.hpp as a warp, and the kernels that give each token one.
#pragma once

#include <cstdint>

#include <hmoe/detail/kernels/grid.cuh>
#include <hmoe/detail/kernels/token_rows.cuh>
#include <hmoe/detail/routing/token.hpp>

namespace hmoe::detail::kernels {

/// A warp for each of a multiprocessor's schedulers, so that a small batch spreads over the GPU.
inline constexpr int token_warps = 4;
inline constexpr int token_threads = token_warps * warp_size;

template <class Rows>
class warp_token {
 public:
  __device__ warp_token(const token_work& work, std::int64_t index, Rows rows)
      : work_(work), index_(index), rows_(rows) {}

  __device__ std::int64_t index() const { return index_; }

  // The type is tested outside the loop, so that a lane's loads are all in flight together.
  __device__ auto load(const any_matrix& matrix) {
    if (matrix.type == element_type::f32) return load_experts(matrix.row<const float>(index_));
    auto row = rows_.template wide_row<float>(work_.experts);
    if (matrix.type == element_type::f16) return filled_from(row, matrix.row<const float16>(index_));
    return filled_from(row, matrix.row<const bfloat16>(index_));
  }
  __device__ auto load_logits(const any_matrix& matrix) {
    const auto row = load(matrix);
    bool found = false;
    for_slots(row, [&](int slot, int e) { found |= e < row.size && !is_number(cell(row, slot)); });
    saw_nan_ |= __any_sync(whole_warp, found) != 0;
    return row;
  }
  __device__ bool saw_nan() const { return saw_nan_; }
  template <class Row>
  __device__ void store(const any_matrix& matrix, const Row& row) const {
    for_slots(row, [&](int slot, int e) {
      if (e < row.size) matrix.write(index_, e, cell(row, slot));
    });
  }
  template <class T>
  __device__ auto load_experts(const T* from) {
    return filled_from(rows_.template wide_row<T>(work_.experts), from);
  }
  template <class T>
  __device__ auto load_choices(const T* from) {
    return filled_from(rows_.template short_row<T>(work_.k), from);
  }
  template <class T, class Row>
  __device__ void store_choices(T* to, const Row& row) const {
    for_slots(row, [&](int slot, int j) {
      if (j < work_.k) to[j] = cell(row, slot);
    });
  }
  __device__ static void store_one(float* to, float value) {
    if (lane_index() == 0) *to = value;
  }
  template <class T>
  __device__ auto per_expert(T value) {
    return filled(rows_.template wide_row<T>(work_.experts), [value](int, int) { return value; });
  }
  template <class T>
  __device__ auto per_choice(T value) {
    return filled(rows_.template short_row<T>(work_.k), [value](int, int) { return value; });
  }

  template <class F, class Row, class... More>
  __device__ auto map_at(const F& f, const Row& row, const More&... more) {
    auto made = rows_.template like<decltype(f(0, cell(row, 0), cell(more, 0)...))>(row);
    for_slots(row, [&](int slot, int i) { cell(made, slot) = f(i, cell(row, slot), cell(more, slot)...); });
    return made;
  }
  template <class F, class... More>
  __device__ auto map(const F& f, const More&... rows) {
    return map_at(without_position<F>{f}, rows...);
  }
  template <class F, class Row, class... More>
  __device__ static float sum(const F& f, const Row& row, const More&... more) {
    float total = 0;
    for_slots(row, [&](int slot, int i) {
      const float term = f(cell(row, slot), cell(more, slot)...);
      total += i < row.size ? term : 0.0F;
    });
    return lanes_sum<row_sum_lanes>(total);
  }
  template <class Row, class T>
  __device__ static T max(const Row& row, T floor) {
    for_slots(row, [&](int slot, int i) { floor = i < row.size ? larger(floor, cell(row, slot)) : floor; });
    return warp_max(floor);
  }

  /// Each round finds the largest key, then its lowest position, and strikes that out.
  template <class Row>
  __device__ auto top(const Row& keys, std::int32_t count) {
    auto left = map_at([&](int i, std::int32_t key) { return i < keys.size ? key : INT32_MIN; }, keys);
    auto best = rows_.template short_row<std::int32_t>(count);
#pragma unroll 1
    for (int round = 0; round < count; ++round) {
      std::int32_t own = excluded_key;
      std::int32_t own_position = 0;
      for_slots(left, [&](int slot, int i) {
        own_position = cell(left, slot) > own ? i : own_position;
        own = larger(own, cell(left, slot));
      });
      const std::int32_t peak = warp_max(own);
      const std::int32_t position = -warp_max(own == peak ? -own_position : INT32_MIN);
      rows_.set(left, position, +excluded_key);
      rows_.set(best, round, position);
    }
    return best;
  }
  template <class Row>
  __device__ static auto at(const Row& row, std::int32_t position) {
    return Rows::at(row, position);
  }
  template <class Table, class Positions>
  __device__ auto lookup(const Table& table, const Positions& positions) {
    const auto element_at = rows_.share(table);
    return map([&](std::int32_t i) { return element_at(clamp_position(i, table.size)); }, positions);
  }
  template <class Positions, class Values>
  __device__ auto scatter(const Positions& positions, const Values& values) {
    auto sums = per_expert(0.0F);
#pragma unroll 1
    for (int j = 0; j < positions.size; ++j) {
      const std::int32_t position = at(positions, j);
      const float value = at(values, j);
      for_slots(sums, [&](int slot, int e) { cell(sums, slot) += e == position ? value : 0.0F; });
    }
    return sums;
  }

  template <class Row>
  __device__ auto group_best(const Row& keys, std::int32_t width) {
    const auto key_at = rows_.share(keys);
    auto first = rows_.template short_row<std::int32_t>(keys.size / width);
    auto second = rows_.template short_row<std::int32_t>(first.size);
    for_groups(first.size, [&](int group, int start) {
      best_two<std::int32_t> best{excluded_key, excluded_key};
      for (int i = lane_index() % group_lanes; i < width; i += group_lanes)
        best = with_best(best, key_at(group * width + i));
      for (int distance = group_lanes / 2; distance > 0; distance /= 2) {
        best = with_best(best, best_two<std::int32_t>{__shfl_xor_sync(whole_warp, best.first, distance),
                                                      __shfl_xor_sync(whole_warp, best.second, distance)});
      }
      store_group_results(first, start, best.first);
      store_group_results(second, start, best.second);
    });
    return best_two<decltype(first)>{first, second};
  }
  template <class Row>
  __device__ auto group_sum(const Row& row, std::int32_t width) {
    const auto value_at = rows_.share(row);
    auto sums = rows_.template short_row<float>(row.size / width);
    for_groups(sums.size, [&](int group, int start) {
      float total = 0;
      for (int i = lane_index() % group_lanes; i < width; i += group_lanes)
        total += value_at(group * width + i);
      store_group_results(sums, start, lanes_sum<group_lanes>(total));
    });
    return sums;
  }
  template <class Row>
  __device__ auto spread(const Row& groups, std::int32_t width) {
    const auto value_at = rows_.share(groups);
    // A float product is exact enough for 2^20 experts, and far cheaper than an integer division.
    const float per_width = quotient(1.0F, to_float(width));
    return filled(rows_.template wide_row<typename Row::value_type>(work_.experts), [&](int, int e) {
      return value_at(smaller(truncate_to_int((to_float(e) + 0.5F) * per_width), groups.size - 1));
    });
  }

  template <class Row>
  __device__ void tally(std::int64_t first, const Row& row) const {
    for_slots(row, [&](int slot, int i) {
      if (i < row.size && cell(row, slot) != 0) add_to_stripe(first + i, cell(row, slot));
    });
  }
  __device__ void tally_one(std::int64_t position, std::int64_t amount) const {
    if (lane_index() == 0) add_to_stripe(position, amount);
  }

 private:
  static constexpr int groups_at_once = warp_size / group_lanes;

  template <class Row, class Value>
  __device__ static Row filled(Row row, const Value& value) {
    for_slots(row, [&](int slot, int i) { cell(row, slot) = value(slot, i); });
    return row;
  }
  template <class Row, class T>
  __device__ static Row filled_from(Row row, const T* from) {
    return filled(
        row, [&](int, int i) { return static_cast<typename Row::value_type>(i < row.size ? from[i] : T{}); });
  }

  /// Calls `f(group, start)` with eight lanes on each of the four groups from `start` on.
  template <class F>
  __device__ static void for_groups(int groups, const F& f) {
    for (int start = 0; start < groups; start += groups_at_once) {
      f(smaller(start + lane_index() / group_lanes, groups - 1), start);
    }
  }
  /// Moves those four groups' results to the lanes that own them.
  template <class Row, class T>
  __device__ static void store_group_results(Row& row, int start, T result) {
    const T own = __shfl_sync(whole_warp, result, lane_index() % groups_at_once * group_lanes);
    for_slots(row, [&](int slot, int i) {
      if (i >= start && i < start + groups_at_once) cell(row, slot) = own;
    });
  }

  __device__ void add_to_stripe(std::int64_t position, std::int64_t amount) const {
    std::int64_t* const stripe = work_.tallies.row(blockIdx.x % static_cast<unsigned>(work_.tallies.rows));
    atomicAdd(reinterpret_cast<unsigned long long*>(stripe + position),
              static_cast<unsigned long long>(amount));
  }

  token_work work_;
  std::int64_t index_;
  Rows rows_;
  bool saw_nan_ = false;
};

template <int Slots, class Body>
__global__ void __launch_bounds__(token_threads) tokens_in_registers(token_work work, Body body) {
  __shared__ std::int32_t stages[token_warps][Slots * warp_size];
  if (warp_index() >= work.tokens) return;
  warp_token<register_rows<Slots>> token(work, warp_index(), {stages[threadIdx.x / warp_size]});
  body(token);
}

/// Each warp that has a row of the arenas takes tokens in turn. Few blocks run, so registers need not be
/// spared.
template <class Body>
__global__ void __launch_bounds__(token_threads, 1)
    tokens_in_memory(token_work work, matrix_view<float> floats, matrix_view<std::int32_t> integers,
                     Body body) {
  const std::int64_t warp = warp_index();
  if (warp >= floats.rows) return;
  for (std::int64_t index = warp; index < work.tokens; index += floats.rows) {
    warp_token<memory_rows> token(work, index, {row_arena(floats.row(warp), integers.row(warp))});
    body(token);
    __syncwarp();
  }
}

}  // namespace hmoe::detail::kernels
