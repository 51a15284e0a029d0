// The token of detail/routing/token.hpp in plain C++.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <numeric>

#include <hmoe/detail/routing/token.hpp>

namespace hmoe::detail {

/// Writes the positions of the `count` largest keys, best first.
[[gnu::noinline]] inline void top_positions(memory_row<std::int32_t> keys, std::int32_t count,
                                            std::int32_t* best) {
  const auto before = [keys](std::int32_t a, std::int32_t b) {
    return keys.data[a] != keys.data[b] ? keys.data[a] > keys.data[b] : a < b;
  };
  std::iota(best, best + count, 0);
  std::sort(best, best + count, before);
  for (std::int32_t i = count; i < keys.size; ++i) {
    if (keys.data[i] <= keys.data[best[count - 1]]) continue;
    std::int32_t place = count - 1;
    for (; place > 0 && before(i, best[place - 1]); --place) best[place] = best[place - 1];
    best[place] = i;
  }
}

template <int Lanes, class Value>
float sum_in_lanes(std::int32_t size, const Value& value) {
  std::array<float, Lanes> sums{};
  for (std::int32_t i = 0; i < size; ++i) sums[i % Lanes] += value(i);
  for (int half = Lanes / 2; half > 0; half /= 2) {
    for (int lane = 0; lane < half; ++lane) sums[lane] += sums[lane + half];
  }
  return sums[0];
}

class portable_token {
 public:
  using floats = memory_row<float>;
  using integers = memory_row<std::int32_t>;

  portable_token(const token_work& work, std::int64_t index, row_arena arena, std::int64_t* tallies)
      : index_(index), experts_(work.experts), k_(work.k), arena_(arena), tallies_(tallies) {}

  std::int64_t index() const { return index_; }

  floats load(const any_matrix& matrix) {
    return make(experts_, [&](std::int32_t e) { return matrix.read(index_, e); });
  }
  floats load_logits(const any_matrix& matrix) {
    const floats row = load(matrix);
    note_nan(!std::all_of(row.data, row.data + row.size, [](float z) { return is_number(z); }));
    return row;
  }
  bool saw_nan() const { return saw_nan_; }
  void store(const any_matrix& matrix, floats row) const {
    for (std::int32_t e = 0; e < experts_; ++e) matrix.write(index_, e, row.data[e]);
  }
  template <class T>
  memory_row<T> load_experts(const T* from) {
    return make(experts_, [from](std::int32_t e) { return from[e]; });
  }
  template <class T>
  memory_row<T> load_choices(const T* from) {
    return make(k_, [from](std::int32_t j) { return from[j]; });
  }
  template <class T>
  void store_choices(T* to, memory_row<T> row) const {
    std::copy_n(row.data, k_, to);
  }
  static void store_one(float* to, float value) { *to = value; }
  template <class T>
  memory_row<T> per_expert(T value) {
    return make(experts_, [value](std::int32_t) { return value; });
  }
  template <class T>
  memory_row<T> per_choice(T value) {
    return make(k_, [value](std::int32_t) { return value; });
  }

  template <class F, class Row, class... Rows>
  auto map_at(const F& f, Row row, Rows... rows) {
    return make(row.size, [&](std::int32_t i) { return f(i, row.data[i], rows.data[i]...); });
  }
  template <class F, class... Rows>
  auto map(const F& f, Rows... rows) {
    return map_at(without_position<F>{f}, rows...);
  }
  template <class F, class Row, class... Rows>
  static float sum(const F& f, Row row, Rows... rows) {
    return sum_in_lanes<row_sum_lanes>(row.size,
                                       [&](std::int32_t i) { return f(row.data[i], rows.data[i]...); });
  }
  template <class T>
  static T max(memory_row<T> row, T floor) {
    return std::accumulate(row.data, row.data + row.size, floor, larger<T>);
  }

  integers top(integers keys, std::int32_t count) {
    const integers best = take<std::int32_t>(count);
    top_positions(keys, count, best.data);
    return best;
  }
  template <class T>
  static T at(memory_row<T> row, std::int32_t position) {
    return row.data[position];
  }
  template <class T>
  memory_row<T> lookup(memory_row<T> table, integers positions) {
    return map([table](std::int32_t i) { return table.data[clamp_position(i, table.size)]; }, positions);
  }
  floats scatter(integers positions, floats values) {
    const floats sums = per_expert(0.0F);
    for (std::int32_t j = 0; j < positions.size; ++j) {
      const std::int32_t e = positions.data[j];
      if (e >= 0 && e < experts_) sums.data[e] += values.data[j];
    }
    return sums;
  }

  best_two<integers> group_best(integers keys, std::int32_t width) {
    const std::int32_t groups = keys.size / width;
    const best_two<integers> rows{take<std::int32_t>(groups), take<std::int32_t>(groups)};
    for (std::int32_t group = 0; group < groups; ++group) {
      best_two<std::int32_t> best{excluded_key, excluded_key};
      for (std::int32_t i = 0; i < width; ++i) best = with_best(best, keys.data[group * width + i]);
      rows.first.data[group] = best.first;
      rows.second.data[group] = best.second;
    }
    return rows;
  }
  floats group_sum(floats row, std::int32_t width) {
    return make(row.size / width, [=](std::int32_t group) {
      return sum_in_lanes<group_lanes>(width, [=](std::int32_t i) { return row.data[group * width + i]; });
    });
  }
  template <class T>
  memory_row<T> spread(memory_row<T> groups, std::int32_t width) {
    return make(experts_, [=](std::int32_t e) { return groups.data[e / width]; });
  }

  void tally(std::int64_t first, integers row) const {
    for (std::int32_t i = 0; i < row.size; ++i) tallies_[first + i] += row.data[i];
  }
  void tally_one(std::int64_t position, std::int64_t amount) const { tallies_[position] += amount; }

 protected:
  std::int32_t experts() const { return experts_; }
  std::int32_t k() const { return k_; }
  void note_nan(bool found) { saw_nan_ |= found; }
  template <class T>
  memory_row<T> take(std::int32_t size) {
    return arena_.take<T>(size);
  }

 private:
  template <class Value>
  auto make(std::int32_t size, const Value& value) -> memory_row<decltype(value(0))> {
    const auto row = take<decltype(value(0))>(size);
    for (std::int32_t i = 0; i < size; ++i) row.data[i] = value(i);
    return row;
  }

  std::int64_t index_;
  std::int32_t experts_;
  std::int32_t k_;
  row_arena arena_;
  std::int64_t* tallies_;
  bool saw_nan_ = false;
};

}  // namespace hmoe::detail
