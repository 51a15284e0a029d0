/// @file
/// Views of memory that carry their shape. They own nothing, and work in device code.
#pragma once

#include <cstdint>
#include <type_traits>

#include <hmoe/core/config.hpp>

namespace hmoe {

/// `size` consecutive elements.
template <class T>
struct vector_view {
  /// The first element. It may be null if the view is empty.
  T* data = nullptr;
  /// The number of elements.
  std::int64_t size = 0;

  /// An element. The index is not checked.
  HMOE_HOST_DEVICE T& operator[](std::int64_t index) const { return data[index]; }
  /// The first element, for range-based `for` loops.
  HMOE_HOST_DEVICE T* begin() const { return data; }
  /// One past the last element.
  HMOE_HOST_DEVICE T* end() const { return data + size; }
  /// `count` elements from `first` on. The range is not checked.
  HMOE_HOST_DEVICE vector_view slice(std::int64_t first, std::int64_t count) const {
    return {data + first, count};
  }

  /// The same elements, read-only.
  template <class U, class = std::enable_if_t<std::is_same_v<U, const T>>>
  HMOE_HOST_DEVICE operator vector_view<U>() const {
    return {data, size};
  }
};

/// Deduces `T` from the pointer.
template <class T>
vector_view(T*, std::int64_t) -> vector_view<T>;

/// `[rows, columns]` elements, row after row.
template <class T>
struct matrix_view {
  /// The first element. It may be null if the view is empty.
  T* data = nullptr;
  /// The number of rows.
  std::int64_t rows = 0;
  /// The elements in a row.
  std::int64_t columns = 0;
  std::int64_t stride = columns;  ///< Elements from one row's start to the next.

  /// A row's first element. The index is not checked.
  HMOE_HOST_DEVICE T* row(std::int64_t index) const { return data + index * stride; }
  /// An element. The indices are not checked.
  HMOE_HOST_DEVICE T& operator()(std::int64_t index, std::int64_t column) const { return row(index)[column]; }

  /// `count` rows from row `first` on.
  HMOE_HOST_DEVICE matrix_view slice(std::int64_t first, std::int64_t count) const {
    return {data == nullptr ? data : row(first), count, columns, stride};
  }

  /// The same elements, read-only.
  template <class U, class = std::enable_if_t<std::is_same_v<U, const T>>>
  HMOE_HOST_DEVICE operator matrix_view<U>() const {
    return {data, rows, columns, stride};
  }
};

/// Deduces `T` from the pointer.
template <class T>
matrix_view(T*, std::int64_t, std::int64_t) -> matrix_view<T>;
/// Deduces `T` from the pointer.
template <class T>
matrix_view(T*, std::int64_t, std::int64_t, std::int64_t) -> matrix_view<T>;

}  // namespace hmoe
