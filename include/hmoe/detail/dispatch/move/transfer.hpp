// One call's work, and the parts of a dispatcher that do it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include <hmoe/detail/all_to_all/dense.hpp>
#include <hmoe/detail/comm/failed_outputs.hpp>
#include <hmoe/detail/dispatch/calls/arguments.hpp>
#include <hmoe/detail/dispatch/memory/buffers.hpp>
#include <hmoe/detail/dispatch/plan/errors.hpp>
#include <hmoe/detail/dispatch/plan/ledger.hpp>

namespace hmoe::detail {

template <class Backend>
struct dispatch_parts {
  rank_context<Backend>& ranks;
  const dispatch_shape& shape;
  const rank_routes& routes;
  const route_tables& tables;
  dense_exchange<Backend>& dense;
  buffers<Backend>& memory;
  plan_ledger<Backend>& ledger;
  plan_errors<Backend>& errors;
};

enum class motion : std::uint8_t { outward, back, values_back };
enum class coding : std::uint8_t { plain, quantize, quantized };

/// It has been checked, and is plain data, so that it can wait in a queue.
template <class Backend>
struct transfer {
  /// The whole collective call. Only the code that a program's calls name here is compiled into it.
  void (*perform)(dispatch_parts<Backend>&, Backend&, const transfer&) = nullptr;
  const row_coder<Backend>* coder = nullptr;

  operation what = operation::dispatch;
  motion way = motion::outward;
  dispatch_path path = dispatch_path::planned;
  const plan_storage* plan = nullptr;  // null if the call makes it from `choices`
  plan_input choices{};
  call_outcome* outcome = nullptr;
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
  any_rows saved_rows{};  // what the weights' gradient is the dot product with
  // Or the gradient itself: a column for each choice in an inbox of tokens, and otherwise one.
  matrix_view<const float> row_gradients{};
  matrix_view<float> weights_gradient{};

  std::int64_t wire_bytes() const { return form == coding::plain ? tokens.row_bytes() : layout.bytes(); }
  matrix_view<const std::byte> sent_rows() const {
    return form == coding::quantized ? coded.codes : matrix_view<const std::byte>(tokens.bytes());
  }
  bool into_own_rows() const { return way == motion::outward && rows.data != nullptr; }

  /// For a call that has made its plan, and whose outcome has an inbox with room for it.
  void deliver(const std::shared_ptr<plan_storage>& made) {
    plan = made.get();
    buffer = outcome->buffer.get();
    buffer->plan = plan;
    outcome->made = hmoe::plan(made);
  }

  call_outputs outputs() const {
    call_outputs all{.weights_gradient = bytes_of(weights_gradient)};
    if (way == motion::back) all.rows = tokens.bytes();
    if (into_own_rows())
      all.rows = {rows.data, plan == nullptr ? rows.rows : plan->inbox_rows, wire_bytes(), rows.stride};
    if (way != motion::outward || plan == nullptr) return all;
    if (!into_own_rows()) all.rows = {buffer->rows, plan->inbox_rows, wire_bytes()};
    all.rows_are_inbox = !into_own_rows();
    all.row_weights = bytes_of(matrix_view{buffer->weights, 1, plan->inbox_rows});
    return all;
  }

  /// All that must be the same on every rank.
  call description() const {
    // Quantised rows look alike on the wire, whoever quantised them.
    const std::uint64_t kind = form == coding::plain
                                   ? static_cast<std::uint64_t>(tokens.type) + 1
                                   : mix(mix(layout.code_bytes, layout.scale_bytes), layout.row_scales);
    const std::uint64_t form_of_rows =
        mix(mix(mix(kind, static_cast<std::uint64_t>(coded.format)), static_cast<std::uint64_t>(way)),
            wants_weights_gradient ? 1 : 0);
    return {.what = what,
            .bytes = wire_bytes(),
            .form = mix(form_of_rows, choices.most_tokens),
            .plan = plan == nullptr ? 0 : plan->number};
  }

  /// What its messages are tagged with. Ranks that share a batch compare the rest in their headers, so that
  /// one that has refused its batch can take part without knowing it.
  call identity() const {
    if (path != dispatch_path::shared) return description();
    if (plan == nullptr) return {.what = operation::dispatch_shared};
    const bool returns = way != motion::outward || wants_weights_gradient;
    return {.what = returns ? operation::combine : what,
            .form = static_cast<std::uint64_t>(plan->layout.room.tokens)};
  }
};

}  // namespace hmoe::detail
