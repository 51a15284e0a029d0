/// @file
/// A layer in parts: the experts run on one part while later ones travel out and earlier ones return.
///
/// A part is the plan of a consecutive slice of each rank's tokens. The dispatcher needs `pipeline_inboxes`
/// inboxes, and its `max_tokens` and `max_inbox_rows` bound one part. An error about an id counts tokens from
/// its part's first.
#pragma once

#include <cstdint>
#include <span>
#include <type_traits>

#include <hmoe/detail/dispatch/calls/run_parts.hpp>
#include <hmoe/dispatch/dispatcher.hpp>

namespace hmoe {

/// The free inboxes that a pipeline needs: an input and an output for the part at work, and one for each part
/// that travels.
inline constexpr int pipeline_inboxes = detail::inboxes_for_parts;

/// Collective. Plans as many parts as `parts` has elements, the same number on every rank. Parts may be
/// empty. The first and last are shorter, which hides more, if `max_tokens` leaves room: best is tokens /
/// (parts - 1).
template <element T, executor Executor, detail::expert_id Id>
void plan_parts(dispatcher<T, Executor>& moe, const basic_routing<Id>& chosen, std::span<plan> parts,
                std::uint32_t tag = 0) {
  const std::int64_t count = std::ssize(parts);
  for (plan& part : parts) part = {};
  for (std::int64_t part = 0; part < count; ++part) {
    detail::plan_call asked = detail::plan_call_of(chosen, tag);
    asked.part = part;
    asked.parts = count;
    parts[part] = engine_of(moe).plan(asked);
  }
}

/// Collective. Dispatch, experts and combine, overlapped, along plans that have a row for each choice.
/// `tokens` and `between_nodes` are as in those calls.
///
/// `experts(part, const inbox<T>& input, matrix_view<U> output)` runs on the calling thread, once per part
/// and in order. It may make collective calls on the same transport, which first wait for the parts in
/// flight. If it throws, the dispatcher is poisoned and the peers are told.
template <element T, executor Executor, element U, class Experts,
          detail::tokens_of<T> Tokens = matrix_view<const T>>
void forward_parts(dispatcher<T, Executor>& moe, std::span<const plan> parts, const Tokens& tokens,
                   matrix_view<U> output, Experts experts,
                   const std::type_identity_t<sum_format<Executor>>& between_nodes = {}) {
  detail::as_pipeline_call(moe, [&] {
    detail::check_parts(moe, parts, detail::rows_in(tokens), output, "tokens", "output");
    detail::check_sum_format(moe.options(), between_nodes.format());
    detail::require(summary_of(parts.front()).token_slots == nullptr,
                    "dispatch_tokens made these plans; give forward_parts the routing instead.");
  });
  detail::run_parts<U>(
      moe, static_cast<int>(parts.size()), output.columns,
      [&](int part) { return moe.begin_dispatch(parts[part], detail::part_of(tokens, parts, part)); },
      experts,
      [&](int part, const plan& made, matrix_view<U> rows) {
        return moe.begin_combine(made, rows, detail::part_of(output, parts, part), {}, between_nodes);
      });
}

/// Collective. The same pipeline on the path `Path`, with no plans beforehand: it cuts the batch as
/// `plan_parts` does, and leaves each part's plan in `parts`. On the path `tokens`, the experts' input is a
/// `token_inbox`. It takes no `live_tokens`.
template <dispatch_path Path = dispatch_path::direct, element T, executor Executor, detail::expert_id Id,
          element U, class Experts, detail::tokens_of<T> Tokens = matrix_view<const T>>
  requires(Path != dispatch_path::planned)
void forward_parts(dispatcher<T, Executor>& moe, const basic_routing<Id>& chosen, std::span<plan> parts,
                   const Tokens& tokens, matrix_view<U> output, Experts experts, std::uint32_t tag = 0,
                   const std::type_identity_t<sum_format<Executor>>& between_nodes = {}) {
  detail::as_pipeline_call(moe, [&] {
    engine_of(moe).check_pipeline(std::ssize(parts));
    detail::check_sum_format(moe.options(), between_nodes.format());
    detail::check_batch(moe, chosen.ids.rows, detail::rows_in(tokens), output, "tokens", "output");
    detail::require(chosen.weights.rows == chosen.ids.rows, "weights has ", chosen.weights.rows,
                    " tokens, but ids has ", chosen.ids.rows, ".");
    detail::require(
        chosen.live_tokens == nullptr,
        "this form of forward_parts takes no live_tokens; give padding the id -1, or use plan_parts.");
  });
  const detail::part_cuts cuts{chosen.ids.rows, std::ssize(parts),
                               chosen.max_tokens != 0 ? chosen.max_tokens : moe.options().max_tokens};
  for (plan& part : parts) part = {};
  const auto send = [&](int part) {
    const basic_routing<Id> some{cuts.of(chosen.ids, part), cuts.of(chosen.weights, part), nullptr,
                                 chosen.max_tokens};
    const Tokens rows = detail::slice_of(tokens, cuts.start(part), some.ids.rows);
    if constexpr (Path == dispatch_path::tokens)
      return moe.begin_dispatch_tokens(some, rows, tag);
    else if constexpr (Path == dispatch_path::shared)
      return moe.begin_dispatch_shared(some, rows, tag);
    else
      return moe.begin_dispatch(some, rows, tag);
  };
  detail::run_parts<U>(moe, static_cast<int>(parts.size()), output.columns, send, experts,
                       [&](int part, const plan& made, matrix_view<U> rows) {
                         parts[part] = made;
                         if constexpr (Path == dispatch_path::tokens)
                           return moe.begin_combine_tokens(made, rows, cuts.of(output, part), {},
                                                           between_nodes);
                         else
                           return moe.begin_combine(made, rows, cuts.of(output, part), {}, between_nodes);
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
  const std::int64_t count = std::ssize(parts);
  detail::as_pipeline_call(moe, [&] {
    detail::check_parts(moe, parts, tokens_gradient, output_gradient, "tokens_gradient", "output_gradient");
    if (expert_outputs.empty() && weights_gradient.data == nullptr) return;
    detail::require(std::ssize(expert_outputs) == count, "expert_outputs has ", expert_outputs.size(),
                    " parts, but the plans have ", count, ".");
    engine_of(moe).check_token_rows("weights_gradient", weights_gradient, detail::tokens_in(parts),
                                    moe.options().top_k);
    for (std::int64_t part = 0; part < count; ++part) {
      engine_of(moe).check_inbox_rows(parts[part], "a part of expert_outputs", expert_outputs[part],
                                      output_gradient.columns);
    }
  });
  const auto send = [&](int part) {
    const matrix_view<U> gradient = detail::part_of(output_gradient, parts, part);
    if (expert_outputs.empty()) return moe.begin_combine_backward(parts[part], gradient);
    return moe.begin_combine_backward(parts[part], gradient, expert_outputs[part],
                                      detail::part_of(weights_gradient, parts, part));
  };
  detail::run_parts<T>(moe, static_cast<int>(count), moe.options().hidden, send, experts,
                       [&](int part, const plan& made, matrix_view<T> rows) {
                         return moe.begin_dispatch_backward(made, rows,
                                                            detail::part_of(tokens_gradient, parts, part));
                       });
}

}  // namespace hmoe
