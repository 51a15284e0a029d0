// The loop of a pipeline.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <exception>
#include <span>
#include <string>
#include <utility>

#include <hmoe/detail/core/check.hpp>
#include <hmoe/detail/dispatch/calls/part_cuts.hpp>
#include <hmoe/dispatch/inbox.hpp>

namespace hmoe::detail {

/// Some consecutive tokens, in any of the forms that a dispatch takes.
template <class Tokens>
Tokens slice_of(const Tokens& all, std::int64_t first, std::int64_t count) {
  if constexpr (requires { all.largest_magnitude; })
    return {all.tokens.slice(first, count), all.format, all.largest_magnitude};
  else
    return all.slice(first, count);
}

/// The view of those that has a row for each token.
template <class Tokens>
any_view rows_in(const Tokens& all) {
  if constexpr (requires { all.tokens; })
    return all.tokens;
  else if constexpr (requires { all.codes; })
    return all.codes;
  else
    return all;
}

inline std::int64_t tokens_in(std::span<const plan> parts) {
  std::int64_t tokens = 0;
  for (const plan& part : parts) tokens += part.tokens();
  return tokens;
}

/// A part's own tokens.
template <class Tokens>
Tokens part_of(const Tokens& all, std::span<const plan> parts, int part) {
  return slice_of(all, tokens_in(parts.first(part)), parts[part].tokens());
}

/// `inner` has the tokens' width, unless it holds codes, and `outer` that of the experts' output.
template <class Dispatcher>
void check_batch(Dispatcher& moe, std::int64_t tokens, const any_view& inner, const any_view& outer,
                 const char* inner_name, const char* outer_name) {
  engine_of(moe).check_token_rows(inner_name, inner, tokens,
                                  inner.element_bytes == 1 ? inner.columns : moe.options().hidden);
  engine_of(moe).check_token_rows(outer_name, outer, tokens, outer.columns);
  check_apart(inner_name, inner, outer_name, outer);
}

template <class Dispatcher>
void check_parts(Dispatcher& moe, std::span<const plan> parts, const any_view& inner, const any_view& outer,
                 const char* inner_name, const char* outer_name) {
  engine_of(moe).check_pipeline(std::ssize(parts));
  for (const plan& part : parts) engine_of(moe).check_plan(part);
  check_batch(moe, tokens_in(parts), inner, outer, inner_name, outer_name);
}

/// Runs what may refuse a pipeline on some ranks only, whose next calls must then not pass for the others'
/// parts.
template <class Dispatcher, class Body>
void as_pipeline_call(Dispatcher& moe, const Body& body) {
  try {
    body();
  } catch (...) {
    engine_of(moe).count_refusal();
    throw;
  }
}

/// `send(part)` and `give_back(part, plan, rows)` begin split calls, which the queue of split calls runs in
/// the order begun. A refusal that one of them ends with is the same on all ranks, and poisons nothing.
template <class Out, class Dispatcher, class Send, class Experts, class GiveBack>
void run_parts(Dispatcher& moe, int count, std::int64_t width, const Send& send, Experts& experts,
               const GiveBack& give_back) {
  const auto locally = [&](const char* what, const auto& body) {
    try {
      return body();
    } catch (const std::exception& failure) {
      engine_of(moe).abort_call(text("the pipeline's ", what, " threw: ", cause_of(failure)));
      throw;
    } catch (...) {
      engine_of(moe).abort_call(text("the pipeline's ", what, " threw an unknown exception."));
      throw;
    }
  };
  const auto begin = [&](int part) { return locally("dispatch", [&] { return send(part); }); };
  as_pipeline_call(moe, [&] {
    std::array<decltype(send(0)), parts_in_flight> arriving{send(0)};
    std::array<decltype(give_back(0, plan(), matrix_view<Out>{})), parts_in_flight> returning;
    for (int part = 1; part < std::min(parts_in_flight, count); ++part) arriving[part] = begin(part);
    for (int part = 0; part < count; ++part) {
      const int turn = part % parts_in_flight;
      auto current = std::move(arriving[turn]);
      if (part + parts_in_flight < count) arriving[turn] = begin(part + parts_in_flight);
      const auto input = current.wait();
      auto next = locally("experts", [&] {
        const inbox<Out> output = moe.template lease<Out>(input.plan(), width);
        experts(part, input, output.rows());
        return give_back(part, input.plan(), output.rows());
      });
      if (part >= parts_in_flight) returning[turn].wait();
      returning[turn] = std::move(next);
    }
    for (int part = std::max(count - parts_in_flight, 0); part < count; ++part)
      returning[part % parts_in_flight].wait();
  });
}

}  // namespace hmoe::detail
