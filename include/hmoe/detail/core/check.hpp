// Checks of the views that users pass in. Each names the argument.
#pragma once

#include <cstdint>

#include <hmoe/core/limits.hpp>
#include <hmoe/core/view.hpp>
#include <hmoe/detail/values/require.hpp>

namespace hmoe::detail {

template <class T>
matrix_view<T> as_row(vector_view<T> view) {
  return {view.data, 1, view.size};
}

/// Refuses a view that is malformed, or not in the executor's memory.
template <class Backend, class T>
void check_view(Backend& backend, const char* name, matrix_view<T> view) {
  require(view.rows >= 0 && view.columns >= 0, name, " has the negative shape [", view.rows, ", ",
          view.columns, "].");
  if (view.rows == 0 || view.columns == 0) return;
  require(view.stride >= view.columns, name, " has a stride of ", view.stride, ", less than its ",
          view.columns, " columns.");
  std::int64_t span = 0;
  require(!__builtin_mul_overflow(view.stride, view.rows, &span) &&
              span <= limits::bytes / std::int64_t{sizeof(T)},
          name, " has ", view.rows, " rows with a stride of ", view.stride, ", past the limit of ",
          limits::bytes, " bytes.");
  require(view.data != nullptr, name, " is a null pointer.");
  require(reinterpret_cast<std::uintptr_t>(view.data) % alignof(T) == 0, name, " is not aligned to its ",
          alignof(T), "-byte elements.");
  backend.check_pointer(name, view.data);
}

/// As above, and refuses any shape but `[rows, columns]`.
template <class Backend, class T>
void check_view(Backend& backend, const char* name, matrix_view<T> view, std::int64_t rows,
                std::int64_t columns) {
  require(view.rows == rows && view.columns == columns, name, " has the shape [", view.rows, ", ",
          view.columns, "]; it must be [", rows, ", ", columns, "].");
  check_view(backend, name, view);
}

template <class Backend, class T>
void check_view(Backend& backend, const char* name, vector_view<T> view, std::int64_t size) {
  require(view.size == size, name, " has ", view.size, " elements; it must have ", size, ".");
  check_view(backend, name, as_row(view));
}

/// Whether two views share a byte. Column slices of one matrix do not.
template <class A, class B>
bool overlap(matrix_view<A> a, matrix_view<B> b) {
  if (a.rows == 0 || a.columns == 0 || b.rows == 0 || b.columns == 0) return false;
  constexpr std::int64_t a_size = sizeof(A);
  constexpr std::int64_t b_size = sizeof(B);
  const std::int64_t gap = reinterpret_cast<std::intptr_t>(b.data) - reinterpret_cast<std::intptr_t>(a.data);
  if (gap >= ((a.rows - 1) * a.stride + a.columns) * a_size) return false;
  if (-gap >= ((b.rows - 1) * b.stride + b.columns) * b_size) return false;
  const std::int64_t period = a.stride * a_size;
  if (period != b.stride * b_size) return true;
  const std::int64_t phase = ((gap % period) + period) % period;
  return phase < a.columns * a_size || phase + b.columns * b_size > period;
}

template <class A, class B>
void check_apart(const char* a_name, matrix_view<A> a, const char* b_name, matrix_view<B> b) {
  require(!overlap(a, b), a_name, " and ", b_name, " overlap; give each its own memory.");
}

}  // namespace hmoe::detail
