/// @file
/// Rows that are quantised, and rows that a dispatch is to quantise.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include <hmoe/core/row_format.hpp>
#include <hmoe/core/view.hpp>
#include <hmoe/detail/values/formats/all.hpp>
#include <hmoe/detail/values/rows_origin.hpp>

namespace hmoe {

/// "none", "fp8", "fp8-pow2", "mxfp8", "mxfp4", "nvfp4" or "int8", as the tools spell them.
inline const char* name_of(row_format format) {
  if (format == row_format::none) return "none";
  return detail::with_format(format, []<class Format>(Format) { return Format::name; });
}

/// The bytes that a row of `width` values takes in a message or an inbox. It refuses `none`.
inline std::int64_t coded_row_bytes(row_format format, std::int64_t width) {
  return detail::coded_layout::of(format, width).bytes();
}

/// The bytes of any matrix, for `coded_rows`.
template <class T>
  requires std::is_trivially_copyable_v<T>
matrix_view<const std::byte> as_bytes(matrix_view<T> view) {
  constexpr std::int64_t size = sizeof(T);
  return {reinterpret_cast<const std::byte*>(view.data), view.rows, view.columns * size, view.stride * size};
}

/// Codes and their scales, in the executor's memory. A dispatch sends them as they are. A part that the rows
/// do not have is left empty.
struct coded_rows {
  matrix_view<const std::byte> codes{};   ///< Four-bit codes are two to a byte, the first in its low half.
  matrix_view<const std::byte> scales{};  ///< Those of each row's blocks.
  matrix_view<const float> row_scales{};  ///< `[rows, 1]`: int8's scale, or NVFP4's divisor.
  /// With `none` the parts may have any widths, and mean nothing to hmoe.
  row_format format = row_format::none;
  /// @private
  detail::rows_origin origin{};

  /// `count` of the rows, such as one expert's.
  coded_rows slice(std::int64_t first, std::int64_t count) const {
    const auto part = [&](auto view) { return view.columns == 0 ? view : view.slice(first, count); };
    return {part(codes), part(scales), part(row_scales), format, origin};
  }
};

/// Tokens that a dispatch quantises as it sends them. `quantize` makes it.
template <element T>
struct tokens_to_quantize {
  matrix_view<const T> tokens;  ///< `[tokens, hidden]`.
  row_format format;            ///< Not `none`.
  float largest_magnitude;      ///< See `quantize`.
};

/// Asks a dispatch for this format; nothing is computed here. For NVFP4, a `largest_magnitude` above 0, such
/// as that of a calibration set, takes the place of each row's own. Larger values then saturate.
template <element T>
tokens_to_quantize<std::remove_const_t<T>> quantize(matrix_view<T> tokens, row_format format,
                                                    float largest_magnitude = 0) {
  return {tokens, format, largest_magnitude};
}

}  // namespace hmoe
