// Finds the parts of coded rows.
#pragma once

#include <cstddef>
#include <cstdint>

#include <hmoe/core/coded_rows.hpp>

namespace hmoe::detail {

/// Of rows as they travel.
inline coded_rows parts_of(const std::byte* first, std::int64_t rows, const coded_layout& layout,
                           row_format format) {
  const auto at = [&](std::int64_t offset) { return first == nullptr ? first : first + offset; };
  return {{first, rows, layout.code_bytes, layout.bytes()},
          {at(layout.scales_offset()), rows, layout.scale_bytes, layout.bytes()},
          {reinterpret_cast<const float*>(at(layout.row_scales_offset())), rows, layout.row_scales,
           layout.bytes() / std::int64_t{sizeof(float)}},
          format};
}

}  // namespace hmoe::detail
