// What every path does to bring tokens into rows, and to the rows once they are there.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include <hmoe/detail/dispatch/transfer.hpp>

namespace hmoe::detail {

template <class Backend>
void scatter_tokens(Backend& on, const transfer& job, const item_addresses& where, const row_places& to,
                    const failed_rows& failure = {}) {
  const auto scatter = [&](matrix_view<const std::byte> source, std::int64_t column_offset) {
    scatter_rows(on, scatter_job{.where = where,
                                 .places = to,
                                 .source = source,
                                 .column_offset = column_offset,
                                 .failure = failure});
  };
  if (job.form == transfer::coding::plain) {
    scatter(job.tokens.bytes(), 0);
  } else if (job.form == transfer::coding::quantize) {
    scatter_rows(on, quantize_job{where, to, job.tokens, job.coded.format, job.largest_magnitude, failure});
  } else {
    scatter(job.coded.codes, 0);
    if (job.layout.scale_bytes > 0) scatter(job.coded.scales, job.layout.scales_offset());
    if (job.layout.row_scales > 0) scatter(as_bytes(job.coded.row_scales), job.layout.row_scales_offset());
  }
}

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
void clear_padding(Backend& on, const dispatcher_options& options, const plan_base& plan,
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
void weigh_inbox(Backend& on, const transfer& job, matrix_view<std::byte> rows) {
  weigh_rows(on, weigh_job{{rows.data, rows.rows, job.tokens.width, rows.stride, job.tokens.type},
                           job.plan->offsets + job.plan->experts.size(),
                           job.buffer->weights,
                           job.saved_rows,
                           job.wants_weights_gradient ? job.buffer->gradients : nullptr});
}

}  // namespace hmoe::detail
