// The loop of a pipeline.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <exception>
#include <span>
#include <string>
#include <utility>

#include <hmoe/detail/dispatch/part_cuts.hpp>
#include <hmoe/dispatch/inbox.hpp>

namespace hmoe::detail {

/// The rows of a part's own tokens.
template <class T>
matrix_view<T> part_of(matrix_view<T> all, std::span<const plan> parts, int part) {
  std::int64_t first = 0;
  for (const plan& earlier : parts.first(part)) first += earlier.tokens();
  return all.slice(first, parts[part].tokens());
}

/// `send(part)` and `give_back(part, rows)` begin split calls, which the queue of split calls runs in the
/// order begun.
template <class Out, class Dispatcher, class Send, class Experts, class GiveBack>
void run_parts(Dispatcher& moe, std::span<const plan> parts, std::int64_t width, const Send& send,
               Experts& experts, const GiveBack& give_back) {
  const auto abort_call = [&](const std::string& cause) {
    engine_of(moe).abort_call("the pipeline's experts threw: " + cause);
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

}  // namespace hmoe::detail
