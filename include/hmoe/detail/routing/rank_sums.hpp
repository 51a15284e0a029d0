// Gathers and sums over a scope's ranks.
#pragma once

#include <cstdint>

#include <hmoe/detail/core/memory.hpp>
#include <hmoe/detail/core/steps.hpp>
#include <hmoe/detail/routing/any_scope.hpp>

namespace hmoe::detail {

/// Every rank's `own`, a row each. On one rank that is `own` itself.
template <class Backend, class T>
matrix_view<T> gather_ranks(const any_scope<Backend>& scope, scratch_frame& frame, vector_view<T> own) {
  if (!scope.is_collective()) return {own.data, 1, own.size};
  const vector_view<T> all = frame.take<T>(scope.size() * own.size);
  scope.all_gather(own, all);
  return {all.data, scope.size(), own.size};
}

template <class T>
HMOE_HOST_DEVICE std::int64_t column_sum(matrix_view<T> table, std::int64_t column, std::int64_t rows) {
  std::int64_t sum = 0;
  for (std::int64_t row = 0; row < rows; ++row) sum += table(row, column);
  return sum;
}

/// A count as users get it: 32 bits, saturating.
HMOE_HOST_DEVICE inline std::int32_t narrow_count(std::int64_t count) {
  return static_cast<std::int32_t>(smaller<std::int64_t>(count, INT32_MAX));
}

template <class T>
struct sum_columns {
  matrix_view<T> table;
  T* sums;

  HMOE_HOST_DEVICE void operator()(std::int64_t column) const {
    const std::int64_t sum = column_sum(table, column, table.rows);
    sums[column] = sizeof(T) == sizeof(sum) ? static_cast<T>(sum) : narrow_count(sum);
  }
};

template <class Backend, class T>
void clear(Backend& backend, vector_view<T> values) {
  backend.zero(values.data, values.size * std::int64_t{sizeof(T)});
}

/// Replaces integers by their sums over the ranks.
template <class Backend, class T>
void sum_over_ranks(const any_scope<Backend>& scope, vector_view<T> values) {
  if (!scope.is_collective()) return;
  Backend& backend = scope.backend();
  scratch_frame frame(backend.scratch());
  // Up to this size, gathering everything costs less than a second exchange's latency.
  constexpr std::int64_t most_gathered = 1 << 14;
  if (values.size * scope.size() <= most_gathered) {
    run(backend, each(values.size, sum_columns<T>{gather_ranks(scope, frame, values), values.data}));
    return;
  }
  // Each rank sums one block, so that its work does not grow with the number of ranks.
  const std::int64_t block = ceil_div(values.size, scope.size());
  const vector_view<T> padded = frame.take<T>(block * scope.size());
  const vector_view<T> received = frame.take<T>(padded.size);
  const vector_view<T> own = frame.take<T>(block);
  constexpr std::int64_t size = sizeof(T);
  backend.copy(padded.data, values.data, values.size * size);
  clear(backend, padded.slice(values.size, padded.size - values.size));
  scope.all_to_all(padded, received);
  run(backend, each(block, sum_columns<T>{{received.data, scope.size(), block}, own.data}));
  scope.all_gather(own, padded);
  backend.copy(values.data, padded.data, values.size * size);
}

}  // namespace hmoe::detail
