// Defines the transpose of blocks.
#pragma once

#include <cstddef>
#include <cstdint>

#include <hmoe/detail/all_to_all/transpose.hpp>
#include <hmoe/detail/core/block_copy.hpp>
#include <hmoe/detail/core/check.hpp>

namespace hmoe::detail {

struct transposed_cell {
  block_transpose shape;
  std::int64_t cell_bytes;
  const std::byte* input;
  std::byte* output;

  HMOE_HOST_DEVICE block_copy operator()(std::int64_t cell) const {
    const std::int64_t column = cell / shape.rows;
    const std::int64_t row = cell - column * shape.rows;
    return {output + cell * cell_bytes, input + (row * shape.columns + column) * cell_bytes, cell_bytes};
  }
};

template <class Backend>
void transpose_blocks(Backend& backend, block_transpose shape, const any_view& input,
                      const any_view& output) {
  const std::int64_t size = input.columns;
  require_in_range("the transpose's rows", shape.rows, 1, limits::rows);
  require_in_range("the transpose's columns", shape.columns, 1, limits::rows);
  require_in_range("the transpose's blocks_per_cell", shape.blocks_per_cell, 1, limits::rows);
  check_vector(backend, "input", input, size);
  check_vector(backend, "output", output, size);
  check_apart("input", input, "output", output);
  const std::int64_t cells = shape.rows * shape.columns;
  require(size % cells == 0 && size / cells % shape.blocks_per_cell == 0, "input has ", size,
          " elements, which is not ", shape.rows, " x ", shape.columns, " x ", shape.blocks_per_cell,
          " equal blocks.");
  if (size == 0) return;
  const std::int64_t cell_bytes = size / cells * input.element_bytes;
  copy_blocks(backend, cells, cell_bytes,
              transposed_cell{shape, cell_bytes, input.bytes().data, output.bytes().data});
}

}  // namespace hmoe::detail
