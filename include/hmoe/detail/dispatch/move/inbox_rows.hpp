// What is done to an inbox's rows once they are there.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include <hmoe/detail/dispatch/move/transfer.hpp>

namespace hmoe::detail {

/// By row: between a matrix of the user's and an inbox.
struct live_row {
  const std::int32_t* live_rows;
  matrix_view<const std::byte> from;
  matrix_view<std::byte> to;

  HMOE_HOST_DEVICE block_copy operator()(std::int64_t row) const {
    return row < *live_rows ? block_copy{to.row(row), from.row(row), from.columns} : block_copy{};
  }
};

/// By slot and row of padding; and then by slot, for the weights.
struct padding_block {
  const std::int32_t* offsets;
  const std::int32_t* counts;
  std::int64_t slots;
  std::int64_t most_padding;
  std::int64_t alignment;  // if not 0, a slot's rows are zeroed only up to a multiple of this
  matrix_view<std::byte> rows;
  float* weights;

  HMOE_HOST_DEVICE block_copy operator()(std::int64_t i) const {
    const bool of_weights = i >= slots * most_padding;
    const std::int64_t slot = of_weights ? i - slots * most_padding : i / most_padding;
    const std::int64_t first = std::int64_t{offsets[slot]} + counts[slot];
    if (of_weights) {
      return {reinterpret_cast<std::byte*>(weights + first), nullptr,
              (offsets[slot + 1] - first) * std::int64_t{sizeof(float)}};
    }
    const std::int64_t row = first + i % most_padding;
    const bool is_padding = row < offsets[slot + 1] && (alignment == 0 || row < round_up(first, alignment));
    return is_padding ? block_copy{rows.row(row), nullptr, rows.columns} : block_copy{};
  }
};

template <class Backend>
void clear_padding(Backend& on, const dispatcher_options& options, const plan_storage& plan,
                   matrix_view<std::byte> rows, float* weights) {
  const std::int64_t padding =
      std::min(std::max(options.rows_per_expert, options.row_alignment - 1), plan.inbox_rows);
  if (padding == 0) return;
  const std::int64_t zeroed =
      options.zero_spare_rows ? padding : std::min(padding, options.row_alignment - 1);
  const std::int64_t slots = std::ssize(plan.experts);
  copy_blocks(on, slots * (zeroed + 1), std::max(rows.columns, padding * std::int64_t{sizeof(float)}),
              padding_block{plan.offsets, plan.counts, slots, zeroed,
                            options.zero_spare_rows ? 0 : options.row_alignment, rows, weights});
}

/// Multiplies the rows that have arrived by their weights, and first finds the weights' gradient if asked.
template <class Backend>
void weigh_inbox(Backend& on, const transfer<Backend>& job, matrix_view<std::byte> rows) {
  weigh_rows(on, weigh_job{{rows.data, rows.rows, job.tokens.width, rows.stride, job.tokens.type},
                           job.plan->live_rows,
                           job.buffer->weights,
                           job.saved_rows,
                           job.wants_weights_gradient ? job.buffer->gradients : nullptr});
}

}  // namespace hmoe::detail
