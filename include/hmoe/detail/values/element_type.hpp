// Element types as run-time values.
#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

#include <hmoe/core/element.hpp>

namespace hmoe::detail {

/// An element type as a value, so that code which only moves rows is compiled once.
enum class element_type : std::uint8_t { f32, f16, bf16 };

template <element T>
inline constexpr element_type type_of = std::same_as<std::remove_const_t<T>, float>     ? element_type::f32
                                        : std::same_as<std::remove_const_t<T>, float16> ? element_type::f16
                                                                                        : element_type::bf16;

/// Calls `visitor` with a value of the type.
template <class Visitor>
auto with_element(element_type type, const Visitor& visitor) {
  if (type == element_type::f32) return visitor(float{});
  if (type == element_type::f16) return visitor(float16{});
  return visitor(bfloat16{});
}

constexpr std::int64_t size_of(element_type type) { return type == element_type::f32 ? 4 : 2; }

constexpr const char* name_of(element_type type) {
  if (type == element_type::f32) return "float32";
  return type == element_type::f16 ? "float16" : "bfloat16";
}

}  // namespace hmoe::detail
