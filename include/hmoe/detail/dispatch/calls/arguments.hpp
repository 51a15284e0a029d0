// The arguments and results of a dispatcher's calls, as plain structs.
#pragma once

#include <concepts>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>

#include <hmoe/core/error.hpp>
#include <hmoe/core/routing.hpp>
#include <hmoe/detail/values/any_view.hpp>
#include <hmoe/detail/values/lease.hpp>
#include <hmoe/dispatch/inbox.hpp>
#include <hmoe/dispatch/options.hpp>
#include <hmoe/dispatch/plan.hpp>

namespace hmoe::detail {

template <class Id>
concept expert_id =
    std::signed_integral<Id> && (sizeof(Id) == sizeof(std::int32_t) || sizeof(Id) == sizeof(std::int64_t));

struct plan_call {
  any_view ids;
  any_view weights;
  const std::int32_t* live_tokens = nullptr;
  std::int64_t max_tokens = 0;
  std::uint32_t tag = 0;
  std::int64_t part = 0;
  std::int64_t parts = 0;                // 0 outside a pipeline
  const std::string* refusal = nullptr;  // the caller's own
};

template <class Id>
plan_call plan_call_of(const basic_routing<Id>& chosen, std::uint32_t tag) {
  return {chosen.ids, chosen.weights, chosen.live_tokens, chosen.max_tokens, tag};
}

inline void check_sum_format(const dispatcher_options& options, row_format format) {
  require(
      format == row_format::none || options.summation == summation::by_node, "a combine in ", name_of(format),
      " rounds only what crosses nodes, so it cannot keep the promise of summation::by_choice; use by_node.");
}

/// Stands for a program's use of formats.
template <class Backend>
struct row_coder;

enum class row_operation : std::uint8_t {
  dispatch,
  dispatch_quantizing,
  dispatch_quantized,
  combine,
  combine_tokens,
  combine_backward,  // it and the rest belong to the backward pass
  dispatch_backward,
  input_weights_backward,
  expert_weights_backward,
  token_weights_backward,
};

/// A call that moves rows along a plan. Each operation reads only the views that it has.
struct row_call {
  row_operation what;
  any_view tokens{};                // a row per token: read on the way out, and written on the way back
  std::optional<any_view> rows{};   // a row per inbox row; on the way out, an inbox if there is none
  std::optional<any_view> extra{};  // an addend, or what the weights' gradient comes from
  matrix_view<float> weights_gradient{};
  coded_rows
      coded{};  // in place of the tokens; or only the format, in which they go out or their sums come back
  float largest_magnitude = 0;

  bool is_backward() const { return what >= row_operation::combine_backward; }
};

/// What a dispatcher of `T` sends as codes and scales.
template <class Coded, class T>
concept coded_tokens = std::same_as<Coded, coded_rows> || std::same_as<Coded, tokens_to_quantize<T>>;

template <class Tokens, class T>
concept tokens_of = coded_tokens<Tokens, T> || std::convertible_to<Tokens, matrix_view<const T>>;

/// The element type of their inbox.
template <class Tokens, class T>
using arriving = std::conditional_t<coded_tokens<Tokens, T>, std::byte, T>;

template <class T, class Tokens>
row_call dispatch_of(const Tokens& tokens, const std::optional<any_view>& rows = {}) {
  if constexpr (std::same_as<Tokens, coded_rows>) {
    return {.what = row_operation::dispatch_quantized, .rows = rows, .coded = tokens};
  } else if constexpr (coded_tokens<Tokens, T>) {
    return {.what = row_operation::dispatch_quantizing,
            .tokens = tokens.tokens,
            .rows = rows,
            .coded = {.format = tokens.format},
            .largest_magnitude = tokens.largest_magnitude};
  } else {
    return {row_operation::dispatch, matrix_view<const T>(tokens), rows};
  }
}

/// What only running a call tells. A split call fills it in on its own thread.
struct call_outcome {
  std::optional<error> refusal;  // thrown on every rank, and it poisons nothing
  hmoe::plan made;               // by a dispatch with a routing
  lease buffer;
};

/// What a call that has begun keeps alive, and what an outward one delivers.
struct call_result {
  hmoe::plan made;
  lease buffer{};
  lease source{};  // the inbox that the caller's rows lie in
  std::int64_t width = 0;
  std::byte* own_rows = nullptr;  // the caller's, if the rows are not in the buffer
  std::int64_t stride = 0;        // in bytes
  coded_layout layout{};
  row_format format = row_format::none;
  bool makes_plan = false;
  std::uint64_t ticket = 0;  // of a split call
  std::shared_ptr<call_outcome> outcome{};

  template <class T>
  inbox<T> arrivals() && {
    const matrix_view<T> rows{reinterpret_cast<T*>(own_rows != nullptr ? own_rows : buffer->rows),
                              made.inbox_rows(), width, stride / std::int64_t{sizeof(T)}};
    return {std::move(made), std::move(buffer), rows, layout, format};
  }
};

}  // namespace hmoe::detail
