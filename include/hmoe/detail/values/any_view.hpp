// A view whose element type is a run-time value, as calls hand their arguments to the compiled code.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include <hmoe/core/view.hpp>
#include <hmoe/detail/values/element_type.hpp>

namespace hmoe::detail {

/// It holds the caller's numbers as they were given, unchecked. A vector is one row.
struct any_view {
  const void* data = nullptr;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t stride = 0;  // in elements
  std::int32_t element_bytes = 1;
  std::int32_t alignment = 1;
  element_type type = element_type::f32;  // if it is one of those

  any_view() = default;

  template <class T>
  any_view(matrix_view<T> view)
      : data(view.data),
        rows(view.rows),
        columns(view.columns),
        stride(view.stride),
        element_bytes(sizeof(T)),
        alignment(alignof(T)) {
    if constexpr (element<T>) type = type_of<T>;
  }

  /// Only once the view has been checked.
  matrix_view<std::byte> bytes() const {
    return {static_cast<std::byte*>(const_cast<void*>(data)), rows, columns * element_bytes,
            stride * element_bytes};
  }

  any_view slice(std::int64_t first, std::int64_t count) const {
    any_view part = *this;
    part.data = bytes().slice(first, count).data;
    part.rows = count;
    return part;
  }
};

/// An input whose bytes can be copied into an output of `T`.
template <class In, class T>
concept copyable_as = std::same_as<std::remove_const_t<In>, T> && std::is_trivially_copyable_v<T>;

template <class T>
matrix_view<T> as_row(vector_view<T> view) {
  return {view.data, 1, view.size};
}

}  // namespace hmoe::detail
