// Declares the transpose of blocks, which is compiled once for each backend.
#pragma once

#include <hmoe/detail/values/any_view.hpp>
#include <hmoe/exchange/block_transpose.hpp>

namespace hmoe::detail {

/// Both views are one row of the same type.
template <class Backend>
void transpose_blocks(Backend& backend, block_transpose shape, const any_view& input, const any_view& output);

}  // namespace hmoe::detail
