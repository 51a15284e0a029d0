// Which dispatch delivered some quantised rows. Their address alone may by now be another inbox's.
#pragma once

#include <cstddef>
#include <cstdint>

namespace hmoe::detail {

struct rows_origin {
  const std::byte* first = nullptr;  // of all the rows that came
  std::int64_t bytes = 0;
  std::uint64_t plan = 0;  // its `plan_summary::name`
  std::uint64_t use = 0;   // of the inbox's buffer; 0 if the rows are in the caller's own matrix

  /// False if the caller has since pointed the view elsewhere.
  bool holds(const std::byte* row) const {
    return reinterpret_cast<std::uintptr_t>(row) - reinterpret_cast<std::uintptr_t>(first) <
           static_cast<std::uintptr_t>(bytes);
  }
};

}  // namespace hmoe::detail
