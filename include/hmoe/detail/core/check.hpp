// Checks of the views that users pass in. Each names the argument.
#pragma once

#include <cstddef>
#include <cstdint>

#include <hmoe/core/limits.hpp>
#include <hmoe/detail/values/any_view.hpp>
#include <hmoe/detail/values/require.hpp>

namespace hmoe::detail {

/// Refuses a view that is malformed, or not in the executor's memory.
template <class Backend>
void check_view(Backend& backend, const char* name, const any_view& view) {
  require(view.rows >= 0 && view.columns >= 0, name, " has the negative shape [", view.rows, ", ",
          view.columns, "].");
  if (view.rows == 0 || view.columns == 0) return;
  require(view.stride >= view.columns, name, " has a stride of ", view.stride, ", less than its ",
          view.columns, " columns.");
  std::int64_t span = 0;
  require(!__builtin_mul_overflow(view.stride, view.rows, &span) &&
              !__builtin_mul_overflow(span, view.element_bytes, &span) && span <= limits::bytes,
          name, " has ", view.rows, " rows with a stride of ", view.stride, ", past the limit of ",
          limits::bytes, " bytes.");
  require(view.data != nullptr, name, " is a null pointer.");
  require((reinterpret_cast<std::uintptr_t>(view.data) & (view.alignment - 1)) == 0, name,
          " is not aligned to its ", view.alignment, "-byte elements.");
  backend.check_pointer(name, view.data);
}

/// As above, and refuses any shape but `[rows, columns]`.
template <class Backend>
void check_view(Backend& backend, const char* name, const any_view& view, std::int64_t rows,
                std::int64_t columns) {
  require(view.rows == rows && view.columns == columns, name, " has the shape [", view.rows, ", ",
          view.columns, "]; it must be [", rows, ", ", columns, "].");
  check_view(backend, name, view);
}

/// For a vector that has been made a row.
template <class Backend>
void check_vector(Backend& backend, const char* name, const any_view& row, std::int64_t size) {
  require(row.columns == size, name, " has ", row.columns, " elements; it must have ", size, ".");
  check_view(backend, name, row);
}

template <class Backend, class T>
void check_view(Backend& backend, const char* name, vector_view<T> view, std::int64_t size) {
  check_vector(backend, name, as_row(view), size);
}

/// Whether two checked views share a byte. Column slices of one matrix do not.
inline bool overlap(const any_view& first, const any_view& second) {
  if (first.rows == 0 || first.columns == 0 || second.rows == 0 || second.columns == 0) return false;
  const matrix_view<std::byte> a = first.bytes();
  const matrix_view<std::byte> b = second.bytes();
  const std::int64_t gap = reinterpret_cast<std::intptr_t>(b.data) - reinterpret_cast<std::intptr_t>(a.data);
  if (gap >= (a.rows - 1) * a.stride + a.columns) return false;
  if (-gap >= (b.rows - 1) * b.stride + b.columns) return false;
  if (a.stride != b.stride) return true;
  const std::int64_t phase = ((gap % a.stride) + a.stride) % a.stride;
  return phase < a.columns || phase + b.columns > a.stride;
}

inline void check_apart(const char* a_name, const any_view& a, const char* b_name, const any_view& b) {
  require(!overlap(a, b), a_name, " and ", b_name, " overlap; give each its own memory.");
}

}  // namespace hmoe::detail
