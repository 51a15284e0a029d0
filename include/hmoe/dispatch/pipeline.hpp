/// @file
/// A layer in parts: the experts run on one part while later ones travel out and earlier ones return.
///
/// A part is the plan of a consecutive slice of each rank's tokens. The dispatcher needs `pipeline_inboxes`
/// inboxes, and its `max_tokens` and `max_inbox_rows` bound one part.
#pragma once

#include <cstdint>
#include <span>

#include <hmoe/detail/core/check.hpp>
#include <hmoe/detail/dispatch/run_parts.hpp>
#include <hmoe/dispatch/dispatcher.hpp>

namespace hmoe {

/// The free inboxes that a pipeline needs: an input and an output for the part at work, and one for each part
/// that travels.
inline constexpr int pipeline_inboxes = detail::inboxes_for_parts;

/// Collective. Plans as many parts as `parts` has elements, the same number on every rank. Parts may be
/// empty. The first and last are shorter, which hides more, if `max_tokens` leaves room: best is tokens /
/// (parts - 1).
template <element T, executor Executor, detail::expert_id Id>
void plan_parts(dispatcher<T, Executor>& moe, const basic_routing<Id>& chosen, std::span<plan> parts) {
  const std::int64_t count = std::ssize(parts);
  for (plan& part : parts) part = {};
  for (std::int64_t part = 0; part < count; ++part) {
    parts[part] = engine_of(moe).plan({chosen.ids, chosen.weights, chosen.live_tokens, 0, part, count});
  }
}

/// Collective. Dispatch, experts and combine, overlapped. `experts(part, const inbox<T>& input,
/// matrix_view<U> output)` runs on the calling thread, once per part and in order. It may make collective
/// calls on the same transport, which first wait for the parts in flight. If it throws, the dispatcher is
/// poisoned and the peers are told.
template <element T, executor Executor, element U, class Experts>
void forward_parts(dispatcher<T, Executor>& moe, std::span<const plan> parts, input_rows<T> tokens,
                   matrix_view<U> output, Experts experts) {
  engine_of(moe).check_parts(parts, "tokens", tokens, moe.options().hidden);
  engine_of(moe).check_parts(parts, "output", output, output.columns);
  detail::check_apart("tokens", tokens, "output", output);
  detail::run_parts<U>(
      moe, parts, output.columns,
      [&](int part) { return moe.begin_dispatch(parts[part], detail::part_of(tokens, parts, part)); },
      experts,
      [&](int part, matrix_view<U> rows) {
        return moe.begin_combine(parts[part], rows, detail::part_of(output, parts, part));
      });
}

/// Collective. The backward of `forward_parts`, overlapped in the same way, with
/// `experts(part, const inbox<U>& output_gradient, matrix_view<T> input_gradient)`.
/// For the weights' gradient under `weighting::output`, give the rows that the experts wrote in each part.
template <element T, executor Executor, element U, class Experts>
void backward_parts(dispatcher<T, Executor>& moe, std::span<const plan> parts, matrix_view<U> output_gradient,
                    matrix_view<T> tokens_gradient, Experts experts,
                    std::span<const input_rows<U>> expert_outputs = {},
                    matrix_view<float> weights_gradient = {}) {
  engine_of(moe).check_parts(parts, "output_gradient", output_gradient, output_gradient.columns);
  engine_of(moe).check_parts(parts, "tokens_gradient", tokens_gradient, moe.options().hidden);
  detail::check_apart("output_gradient", output_gradient, "tokens_gradient", tokens_gradient);
  const std::int64_t count = std::ssize(parts);
  if (!expert_outputs.empty() || weights_gradient.data != nullptr) {
    detail::require(std::ssize(expert_outputs) == count, "expert_outputs has ", expert_outputs.size(),
                    " parts, but the plans have ", count, ".");
    engine_of(moe).check_parts(parts, "weights_gradient", weights_gradient, moe.options().top_k);
    for (std::int64_t part = 0; part < count; ++part) {
      engine_of(moe).check_inbox_rows(parts[part], "a part of expert_outputs", expert_outputs[part],
                                      output_gradient.columns);
    }
  }
  const auto send = [&](int part) {
    const matrix_view<U> gradient = detail::part_of(output_gradient, parts, part);
    if (expert_outputs.empty()) return moe.begin_combine_backward(parts[part], gradient);
    return moe.begin_combine_backward(parts[part], gradient, expert_outputs[part],
                                      detail::part_of(weights_gradient, parts, part));
  };
  detail::run_parts<T>(moe, parts, moe.options().hidden, send, experts, [&](int part, matrix_view<T> rows) {
    return moe.begin_dispatch_backward(parts[part], rows, detail::part_of(tokens_gradient, parts, part));
  });
}

}  // namespace hmoe
