// Quantised rows cross as bytes, and a format as its name. _formats.py gives them their dtypes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include <hmoe/core/coded_rows.hpp>

#include "tensors.hpp"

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

inline hmoe::coded_rows read_coded(const std::string& format, const tensor& codes, const tensor& scales,
                                   const tensor& row_scales) {
  return {hmoe::as_bytes(matrix<std::uint8_t>("codes", codes)),
          hmoe::as_bytes(matrix<std::uint8_t>("scales", scales)), matrix<float>("row_scales", row_scales),
          read_format(format)};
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

/// What `lend` takes of an inbox.
template <class Inbox>
auto contents_of(const Inbox& inbox) {
  if constexpr (requires { inbox.coded(); })
    return inbox.coded();
  else
    return inbox.rows();
}

}  // namespace hmoe_torch
