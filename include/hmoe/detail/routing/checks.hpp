// Checks of a routing call's arguments.
#pragma once

#include <cmath>
#include <cstdint>

#include <hmoe/detail/core/check.hpp>
#include <hmoe/detail/routing/arguments.hpp>
#include <hmoe/detail/routing/call.hpp>

namespace hmoe::detail {

template <class Backend, class T>
void check_scalar(Backend& backend, const char* name, T* pointer) {
  check_view(backend, name, vector_view<T>{pointer, 1}, 1);
}

/// As `check_view`, but an empty view means "none".
template <class Backend, class T>
void check_optional(Backend& backend, const char* name, vector_view<T> view, std::int64_t size) {
  if (view.data != nullptr || view.size != 0) check_view(backend, name, view, size);
}

/// Whether an optional view is there. One for an empty batch still has its columns.
template <class T>
HMOE_HOST_DEVICE bool is_given(const matrix_view<T>& view) {
  return view.data != nullptr || view.rows != 0 || view.columns != 0;
}

inline void require_finite(const char* name, double value) {
  require(std::isfinite(value), name, " is ", value, "; it must be finite.");
}

inline void require_between(const char* name, double value, double least, double most) {
  require(least <= value && value <= most, name, " is ", value, "; it must be from ", least, " to ", most,
          ".");
}

template <class Enum>
void require_enumerator(const char* name, Enum value, Enum last) {
  require_in_range(name, static_cast<std::int64_t>(value), 0, static_cast<std::int64_t>(last));
}

template <class Backend>
void check_ids(Backend& backend, const any_ids& ids) {
  require_in_range("k (the columns of routing.ids)", ids.view.columns, 1, limits::top_k);
  require_in_range("the number of tokens", ids.view.rows, 0, limits::rows / ids.view.columns);
  check_view(backend, "routing.ids", ids.view);
  if (ids.live_tokens != nullptr) check_scalar(backend, "routing.live_tokens", ids.live_tokens);
}

template <class Backend>
void check_choices(Backend& backend, const any_ids& ids, matrix_view<float> weights) {
  check_ids(backend, ids);
  check_view(backend, "routing.weights", weights, ids.view.rows, ids.view.columns);
  check_apart("routing.ids", ids.view, "routing.weights", weights);
}

inline void require_distinct_choices(const gate_call& call) {
  require(call.k() <= call.experts, "k (the columns of routing.ids) is ", call.k(), ", but there are only ",
          call.experts, " experts.");
}

inline void require_k(const gate_call& call, const char* gate, std::int32_t k) {
  require_distinct_choices(call);
  require(call.k() == k, "k (the columns of routing.ids) is ", call.k(), "; the ", gate, " gate needs ", k,
          ".");
}

/// Gives the experts in each group.
inline std::int32_t checked_group_width(const gate_call& call, const char* name, std::int64_t groups) {
  require_in_range(name, groups, 1, call.experts);
  require(call.experts % groups == 0, name, " is ", groups, ", which does not divide the ", call.experts,
          " experts.");
  return static_cast<std::int32_t>(call.experts / groups);
}

}  // namespace hmoe::detail
