// Quantised rows cross as bytes, and a format as its name. ops/formats.py gives them their dtypes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include <hmoe/core/coded_rows.hpp>

#include "named_tensors.hpp"

namespace hmoe_torch {

inline hmoe::row_format read_format(const std::string& name) {
  for (const hmoe::row_format format : hmoe::quantized_formats)
    if (name == hmoe::name_of(format)) return format;
  require(name == hmoe::name_of(hmoe::row_format::none), "the format", "is unknown");
  return hmoe::row_format::none;
}

inline hmoe::scale_layout read_layout(const std::string& name) {
  if (name == "by_block") return hmoe::scale_layout::by_block;
  if (name == "packed_by_block") return hmoe::scale_layout::packed_by_block;
  require(name == "tiled", "the layout", "is unknown");
  return hmoe::scale_layout::tiled;
}

inline hmoe::coded_rows read_coded(hmoe::row_format format, const named_tensors& given) {
  return {hmoe::as_bytes(given.matrix<std::uint8_t>("codes")),
          hmoe::as_bytes(given.matrix<std::uint8_t>("scales")), given.matrix<float>("row_scales"), format};
}

/// A tuple of the three parts' bytes, with `None` for one that the rows do not have.
inline nb::object lend(const hmoe::coded_rows& rows, nb::dlpack::device device, nb::handle owner) {
  const auto part = [&](hmoe::matrix_view<const std::byte> bytes) {
    const hmoe::matrix_view view{reinterpret_cast<const std::uint8_t*>(bytes.data), bytes.rows, bytes.columns,
                                 bytes.stride};
    return view.columns == 0 ? nb::none() : lend(view, device, owner);
  };
  return nb::make_tuple(part(rows.codes), part(rows.scales), part(hmoe::as_bytes(rows.row_scales)));
}

}  // namespace hmoe_torch
