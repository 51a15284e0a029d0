/// @file
/// The optional last arguments of a dispatcher's calls.
#pragma once

#include <concepts>
#include <cstdint>
#include <optional>

#include <hmoe/core/executor.hpp>
#include <hmoe/core/row_format.hpp>
#include <hmoe/detail/dispatch/calls/engine.hpp>

namespace hmoe {

template <element T, executor Executor>
class dispatcher;

/// What a dispatch may be given after its tokens: `tag`, `rows`, or `{rows, tag}`. `Row` is the inbox's
/// element type.
template <class Row>
class dispatch_extras {
 public:
  /// `tag` tells apart the layers that share a dispatcher: ranks that give different tags fail together. A
  /// plan that has been made keeps its own.
  dispatch_extras(std::uint32_t tag = 0) : tag_(tag) {}

  /// The rows arrive in this matrix of the caller's, which a backward pass can keep, and the inbox shows
  /// that.
  ///
  /// It has `plan.inbox_rows()` rows. If the call makes the plan it may have more, and too few are an
  /// overflow. Quantised rows need `coded_row_bytes` columns, no gaps, and an alignment of 16 bytes.
  template <std::integral Tag = std::uint32_t>
  dispatch_extras(matrix_view<Row> rows, Tag tag = 0) : rows_(rows), tag_(static_cast<std::uint32_t>(tag)) {}

  /// For a matrix that is written as `{data, rows, columns}`, with a stride or without.
  template <std::integral... Stride>
  dispatch_extras(Row* data, std::int64_t rows, std::int64_t columns, Stride... stride)
      : dispatch_extras(matrix_view<Row>{data, rows, columns, static_cast<std::int64_t>(stride)...}) {}

 private:
  template <element, executor>
  friend class dispatcher;

  std::optional<detail::any_view> rows_;
  std::uint32_t tag_;
};

/// The format in which a combine sends the partial sums that cross the network. Give a `row_format` in its
/// place.
template <executor Executor>
class sum_format {
  using backend = typename Executor::backend_type;

 public:
  /// The sums travel as they are, and the program compiles no format.
  sum_format() = default;
  /// It needs `summation::by_node`, unless it is `none`.
  sum_format(row_format format) : format_(format), coder_(detail::dispatch_engine<backend>::coder()) {}

  /// `row_format::none` if they travel as they are.
  row_format format() const { return format_; }

 private:
  template <element, executor>
  friend class dispatcher;

  row_format format_ = row_format::none;
  const detail::row_coder<backend>* coder_ = nullptr;
};

}  // namespace hmoe
