// One call's work on rows.
#pragma once

#include <cstddef>
#include <cstdint>

#include <hmoe/detail/comm/failed_outputs.hpp>
#include <hmoe/detail/dispatch/plan_storage.hpp>
#include <hmoe/detail/values/lease.hpp>

namespace hmoe::detail {

/// One call's work, already checked. It is plain data, so that it can wait in a queue.
struct transfer {
  enum class motion : std::uint8_t { outward, back, values_back };
  enum class coding : std::uint8_t { plain, quantize, quantized };

  operation what = operation::dispatch;
  motion way = motion::outward;
  dispatch_path path = dispatch_path::planned;
  const plan_base* plan = nullptr;  // null if the call makes it from `choices`
  plan_input choices{};
  call_outcome* outcome = nullptr;       // only on the direct paths
  const inbox_buffer* buffer = nullptr;  // null on the way back if no peer reads this rank's rows
  any_rows tokens{};                     // read on the way out, written on the way back
  any_rows rows{};  // the user's, in inbox order; on the way out, null unless they are the target
  bool weighted = false;

  coding form = coding::plain;
  coded_layout layout{};  // unless the rows are plain
  coded_rows coded{};     // as in `row_call`
  float largest_magnitude = 0;

  any_rows addend{};
  bool wants_weights_gradient = false;
  any_rows saved_rows{};                        // what the weights' gradient is the dot product with
  const float* row_gradients = nullptr;         // or the gradient itself
  matrix_view<const float> choice_gradients{};  // as that, for an inbox of tokens
  matrix_view<float> weights_gradient{};

  std::int64_t wire_bytes() const { return form == coding::plain ? tokens.row_bytes() : layout.bytes(); }

  call_outputs outputs() const {
    call_outputs all{.weights_gradient = bytes_of(weights_gradient)};
    if (way == motion::back) all.rows = tokens.bytes();
    if (way != motion::outward) return all;
    all.rows =
        rows.data != nullptr ? rows.bytes() : matrix_view{buffer->rows, plan->inbox_rows, wire_bytes()};
    all.rows_are_inbox = rows.data == nullptr;
    all.row_weights = bytes_of(matrix_view{buffer->weights, 1, plan->inbox_rows});
    return all;
  }

  call identity() const {
    // Quantised rows look alike on the wire, whoever quantised them.
    const std::uint64_t kind = form == coding::plain
                                   ? static_cast<std::uint64_t>(tokens.type) + 1
                                   : mix(mix(layout.code_bytes, layout.scale_bytes), layout.row_scales);
    const std::uint64_t form_of_rows =
        mix(mix(mix(kind, static_cast<std::uint64_t>(coded.format)), static_cast<std::uint64_t>(way)),
            wants_weights_gradient ? 1 : 0);
    // The number of shared tokens sets the size of every rank's messages.
    const std::int64_t tokens_of_all = plan == nullptr ? choices.tokens : plan->tokens;
    return {.what = what,
            .bytes = wire_bytes(),
            .form = path == dispatch_path::shared ? mix(form_of_rows, tokens_of_all) : form_of_rows,
            .plan = plan == nullptr ? 0 : plan->number};
  }
};

}  // namespace hmoe::detail
