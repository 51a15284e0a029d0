/// @file
/// A layer in parts: the experts run on one part while later ones travel out and earlier ones return.
///
/// A part is the plan of a consecutive slice of each rank's tokens. The dispatcher needs `pipeline_inboxes`
/// inboxes, and its `max_tokens` and `max_inbox_rows` bound one part.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <exception>
#include <span>
#include <string>
#include <utility>

#include <hmoe/dispatch/dispatcher.hpp>

namespace hmoe {

namespace detail {

/// How many parts may be on their way out, and how many on their way back, beside the one at work. With one,
/// every part runs at the pace of its slowest rank. Two absorb a slow part; three gain no more.
inline constexpr int parts_in_flight = 2;

}  // namespace detail

/// An input and an output for the part at work, and an inbox for each part that travels.
inline constexpr int pipeline_inboxes = 2 + 2 * detail::parts_in_flight;

namespace detail {

/// Nothing hides the first part's way out or the last one's way back, so those two are half the others' size,
/// as far as `most_tokens` in a part allows. Half is what lets the second part arrive while the experts are
/// on the first.
struct part_cuts {
  std::int64_t tokens;
  std::int64_t parts;
  std::int64_t most_tokens;

  std::int64_t start(std::int64_t part) const {
    if (part == 0 || part == parts) return part == 0 ? 0 : tokens;
    if (parts == 2) return tokens / 2;
    const std::int64_t middle = std::min(tokens - ceil_div(tokens, parts - 1), (parts - 2) * most_tokens);
    return (tokens - middle) / 2 + run_start(middle, parts - 2, part - 1);
  }

  template <class T>
  matrix_view<T> of(matrix_view<T> all, std::int64_t part) const {
    return all.slice(start(part), start(part + 1) - start(part));
  }
};

/// The rows of a part's own tokens.
template <class T>
matrix_view<T> part_of(matrix_view<T> all, std::span<const plan> parts, int part) {
  std::int64_t first = 0;
  for (const plan& earlier : parts.first(part)) first += earlier.tokens();
  return all.slice(first, parts[part].tokens());
}

template <class Backend, class T>
void check_parts(engine<Backend>& core, std::span<const plan> parts, const char* name, matrix_view<T> rows,
                 std::int64_t width) {
  require(!parts.empty(), "there are no parts; there must be at least 1.");
  require(core.inboxes().free_count() >= pipeline_inboxes, "inboxes is ", core.shape().options.inboxes,
          " and ", core.inboxes().free_count(), " are free, but a pipeline needs ", pipeline_inboxes, ".");
  std::int64_t tokens = 0;
  for (const plan& part : parts) tokens += core.own(part).tokens;
  check_view(core.backend(), name, rows, tokens, width);
  request<Backend>(core, operation::combine, transfer::motion::back, parts.front())
      .check_width(name, width, sizeof(T));
}

/// `send(part)` and `give_back(part, rows)` begin split calls, which the queue of split calls runs in the
/// order begun.
template <class Out, class Dispatcher, class Send, class Experts, class GiveBack>
void run_parts(Dispatcher& moe, std::span<const plan> parts, std::int64_t width, const Send& send,
               Experts& experts, const GiveBack& give_back) {
  const auto abort_call = [&](const std::string& cause) {
    engine_of(moe).ranks().peers().abort_call("the pipeline's experts threw: " + cause);
  };
  const int count = static_cast<int>(parts.size());
  std::array<decltype(send(0)), parts_in_flight> arriving{send(0)};
  std::array<decltype(give_back(0, matrix_view<Out>{})), parts_in_flight> returning;
  try {
    for (int part = 1; part < std::min(parts_in_flight, count); ++part) arriving[part] = send(part);
    for (int part = 0; part < count; ++part) {
      const int turn = part % parts_in_flight;
      auto current = std::move(arriving[turn]);
      if (part + parts_in_flight < count) arriving[turn] = send(part + parts_in_flight);
      const auto input = current.wait();
      const inbox<Out> output = moe.template lease<Out>(parts[part], width);
      experts(part, input, output.rows());
      auto next = give_back(part, output.rows());
      if (part >= parts_in_flight) returning[turn].wait();
      returning[turn] = std::move(next);
    }
    for (int part = std::max(count - parts_in_flight, 0); part < count; ++part)
      returning[part % parts_in_flight].wait();
  } catch (const std::exception& failure) {
    abort_call(cause_of(failure));
    throw;
  } catch (...) {
    abort_call("an unknown exception");
    throw;
  }
}

}  // namespace detail

/// Collective. Plans as many parts as `parts` has elements, the same number on every rank. Parts may be
/// empty. The first and last are shorter, which hides more, if `max_tokens` leaves room: best is tokens /
/// (parts - 1).
template <element T, executor Executor, detail::expert_id Id>
void plan_parts(dispatcher<T, Executor>& moe, const basic_routing<Id>& chosen, std::span<plan> parts) {
  const std::int64_t count = std::ssize(parts);
  for (plan& part : parts) part = {};
  for (std::int64_t part = 0; part < count; ++part) {
    parts[part] = engine_of(moe).make_plan([&] {
      detail::require(chosen.weights.rows == chosen.ids.rows, "weights has ", chosen.weights.rows,
                      " tokens, but ids has ", chosen.ids.rows, ".");
      const detail::part_cuts cuts{chosen.ids.rows, count, moe.options().max_tokens};
      const basic_routing<Id> slice{cuts.of(chosen.ids, part), cuts.of(chosen.weights, part),
                                    chosen.live_tokens};
      return detail::read_routing(engine_of(moe), slice, cuts.start(part));
    });
  }
}

/// Collective. Dispatch, experts and combine, overlapped. `experts(part, const inbox<T>& input,
/// matrix_view<U> output)` runs on the calling thread, once per part and in order. It may make collective
/// calls on the same transport, which first wait for the parts in flight. If it throws, the dispatcher is
/// poisoned and the peers are told.
template <element T, executor Executor, element U, class Experts>
void forward_parts(dispatcher<T, Executor>& moe, std::span<const plan> parts, input_rows<T> tokens,
                   matrix_view<U> output, Experts experts) {
  detail::check_parts(engine_of(moe), parts, "tokens", tokens, moe.options().hidden);
  detail::check_parts(engine_of(moe), parts, "output", output, output.columns);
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
  detail::check_parts(engine_of(moe), parts, "output_gradient", output_gradient, output_gradient.columns);
  detail::check_parts(engine_of(moe), parts, "tokens_gradient", tokens_gradient, moe.options().hidden);
  detail::check_apart("output_gradient", output_gradient, "tokens_gradient", tokens_gradient);
  const std::int64_t count = std::ssize(parts);
  if (!expert_outputs.empty() || weights_gradient.data != nullptr) {
    detail::require(std::ssize(expert_outputs) == count, "expert_outputs has ", expert_outputs.size(),
                    " parts, but the plans have ", count, ".");
    detail::check_parts(engine_of(moe), parts, "weights_gradient", weights_gradient, moe.options().top_k);
    for (std::int64_t part = 0; part < count; ++part) {
      detail::check_view(engine_of(moe).backend(), "a part of expert_outputs", expert_outputs[part],
                         parts[part].inbox_rows(), output_gradient.columns);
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
