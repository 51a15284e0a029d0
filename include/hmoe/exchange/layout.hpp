/// @file
/// The layout transforms of the leader algorithm, for those who run its exchanges themselves.
#pragma once

#include <hmoe/core/executor.hpp>
#include <hmoe/detail/all_to_all/transpose.hpp>
#include <hmoe/exchange/block_transpose.hpp>

namespace hmoe {

/// Writes `input`, which is equal blocks of any size, to `output` in the transposed order. The two have the
/// same size, and must not overlap. Local; it does not wait for a GPU, and allocates nothing.
template <executor Executor, class In, class T>
  requires detail::copyable_as<In, T>
void transpose_blocks(const Executor& exec, block_transpose shape, vector_view<In> input,
                      vector_view<T> output) {
  detail::transpose_blocks(backend_of(exec), shape, detail::as_row(input), detail::as_row(output));
}

}  // namespace hmoe

#ifndef HMOE_COMPILED
#include <hmoe/detail/all_to_all/transpose_impl.hpp>
#include <hmoe/detail/host/block_copy.hpp>
#endif
