// The generic steps on the calling thread, for the host and for queries that follow a plan without making
// one.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include <hmoe/detail/core/steps.hpp>

namespace hmoe::detail {

template <class Body>
void run_serially(const few_step<Body>& step) {
  for (std::int64_t i = 0; i < step.size; ++i) step.body(i);
}

template <class RowBody>
void run_serially(const few_step<by_cell<RowBody>>& step) {
  const std::int32_t last = step.body.columns - 1;
  for (std::int32_t row = 0; row < step.body.rows; ++row) {
    const auto body = step.body.row_body(row);
    for (std::int32_t column = 0; column < last; ++column) body(column, false);
    body(last, true);
  }
}

template <class First, class Second>
void run_serially(const few_step<both_bodies<First, Second>>& step) {
  run_serially(step.body.first);
  run_serially(few(step.size - step.body.second_start, step.body.second));
}

// These two are copied, since a local copy cannot alias what it writes.
template <class Value>
void run_serially(const scan_step<Value> step) {
  std::uint64_t sum = 0;
  for (std::int64_t i = 0; i < step.size; ++i) {
    const auto value = static_cast<std::uint32_t>(step.value(i));
    step.sums[i] = static_cast<std::int32_t>(sum);
    sum += value;
  }
  step.sums[step.size] = static_cast<std::int32_t>(sum);
  if (sum <= INT32_MAX) return;
  // The first sum that does not fit looks negative.
  std::int32_t* const end = step.sums + step.size + 1;
  std::fill(std::find_if(step.sums, end, [](std::int32_t stored) { return stored < 0; }), end, INT32_MAX);
}

/// The cells are in column-major order.
template <class RowValue>
void run_serially(const scan_step<by_cell<RowValue>>& step) {
  const std::int64_t rows = step.value.rows;
  const std::int32_t last = step.value.columns - 1;
  for (std::int32_t row = 0; row < rows; ++row) {
    const auto value = step.value.row_body(row);
    for (std::int32_t column = 0; column < last; ++column)
      step.sums[column * rows + row] = value(column, false);
    step.sums[last * rows + row] = value(last, true);
  }
  run_serially(scan(step.size, read_from{step.sums}, step.sums));
}

template <class Key>
void run_serially(const rank_step<Key> step) {
  std::fill_n(step.counts, step.bins, 0);
  for (std::int64_t i = 0; i < step.size; ++i) {
    const std::int32_t key = step.key(i);
    if (key >= 0) step.ordinals[i] = step.counts[key]++;
  }
}

template <class Body>
void run_serially(const settle_step<Body>& step) {
  bool changed = true;
  for (std::int32_t round = 0; round < step.most_rounds && std::exchange(changed, false); ++round) {
    for (std::int32_t phase = 0; phase < step.phases; ++phase) {
      for (std::int64_t i = 0; i < step.size; ++i) changed |= step.body(phase, i);
    }
  }
}

struct serial_backend {};

template <class... Steps>
void run(serial_backend& /*backend*/, const Steps&... steps) {
  (run_serially(steps), ...);
}

}  // namespace hmoe::detail
