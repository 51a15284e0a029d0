// What a file says about the elements that follow, whatever its format.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>

#include <hmoe/core/limits.hpp>

#include "arrays/array.hpp"
#include "arrays/input_file.hpp"

namespace hmoe::bench {

/// NumPy's own limit.
inline constexpr std::size_t most_dimensions = 64;

struct array_header {
  std::string dtype;  ///< As the file spells it, for messages.
  std::string type;   ///< NumPy's kind and size, such as "f4"; or "bfloat16".
  bool big_endian = false;
  bool fortran_order = false;
  extents shape{};

  bool holds_integers() const { return !type.starts_with('f') && type != "bfloat16"; }
};

/// Refuses a shape whose bytes, or the product of any of whose extents, would not fit in 64 bits.
inline std::int64_t checked_element_count(const input_file& file, const extents& shape) {
  std::int64_t count = 1;
  std::int64_t nonzero_product = 1;
  for (const std::int64_t extent : shape) {
    file.require(extent <= limits::bytes / nonzero_product, "claims the shape ", to_text(shape),
                 ", which is more data than the file holds.");
    nonzero_product *= std::max<std::int64_t>(extent, 1);
    count *= extent;
  }
  return count;
}

}  // namespace hmoe::bench
