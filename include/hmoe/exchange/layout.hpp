/// @file
/// The layout transforms of the leader scheme, for those who run its exchanges themselves.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include <hmoe/core/executor.hpp>
#include <hmoe/detail/core/block_copy.hpp>
#include <hmoe/detail/core/check.hpp>

namespace hmoe {

/// Reorders blocks from `[rows][columns][blocks_per_cell]` to `[columns][rows][blocks_per_cell]`.
struct block_transpose {
  std::int64_t rows = 1;
  std::int64_t columns = 1;
  std::int64_t blocks_per_cell = 1;
};

/// A leader gathers [source rank][destination node][destination rank];
/// its exchange needs [destination node][destination rank][source rank].
constexpr block_transpose before_leader_exchange(int nodes, int ranks_per_node) {
  return {.rows = ranks_per_node, .columns = std::int64_t{nodes} * ranks_per_node, .blocks_per_cell = 1};
}

/// A leader receives [source node][destination rank][source rank];
/// its scatter needs [destination rank][source node][source rank].
constexpr block_transpose after_leader_exchange(int nodes, int ranks_per_node) {
  return {.rows = nodes, .columns = ranks_per_node, .blocks_per_cell = ranks_per_node};
}

namespace detail {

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

}  // namespace detail

/// Writes `input`, which is equal blocks of any size, to `output` in the transposed order. Local; allocates
/// nothing.
template <executor Executor, class In, class T>
  requires std::same_as<std::remove_const_t<In>, T> && std::is_trivially_copyable_v<T>
void transpose_blocks(const Executor& exec, block_transpose shape, vector_view<In> input,
                      vector_view<T> output) {
  auto& backend = backend_of(exec);
  detail::require_in_range("the transpose's rows", shape.rows, 1, limits::rows);
  detail::require_in_range("the transpose's columns", shape.columns, 1, limits::rows);
  detail::require_in_range("the transpose's blocks_per_cell", shape.blocks_per_cell, 1, limits::rows);
  detail::check_view(backend, "input", input, input.size);
  detail::check_view(backend, "output", output, input.size);
  detail::check_apart("input", detail::as_row(input), "output", detail::as_row(output));
  const std::int64_t cells = shape.rows * shape.columns;
  detail::require(input.size % cells == 0 && input.size / cells % shape.blocks_per_cell == 0, "input has ",
                  input.size, " elements, which is not ", shape.rows, " x ", shape.columns, " x ",
                  shape.blocks_per_cell, " equal blocks.");
  if (input.size == 0) return;
  const std::int64_t cell_bytes = input.size / cells * std::int64_t{sizeof(T)};
  copy_blocks(backend, cells, cell_bytes,
              detail::transposed_cell{shape, cell_bytes, reinterpret_cast<const std::byte*>(input.data),
                                      reinterpret_cast<std::byte*>(output.data)});
}

}  // namespace hmoe
