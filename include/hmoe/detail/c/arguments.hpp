// Reads C's arguments, and checks what C++'s types would have.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <type_traits>

#include <hmoe/detail/values/any_view.hpp>
#include <hmoe/hmoe.hpp>

#include "status.hpp"

namespace hmoe::c {

using detail::any_view;
using detail::require;

template <class T>
T& given(const char* name, T* pointer) {
  require(pointer != nullptr, name, " is a null pointer.");
  return *pointer;
}

/// `make()` gives a new handle's contents. After a failure the handle is null.
template <class Handle, class Make>
hmoe_status create(Handle** made, const Make& make) {
  return guarded([&] {
    given("the place for the new handle", made) = nullptr;
    *made = new Handle{make()};
  });
}

[[noreturn]] inline void built_without(const char* backend) {
  detail::fail(errc::invalid_argument, "this libhmoe was built without ", backend, ".");
}

/// Far above any struct of ours, so that a size which was never set is seldom believed.
inline constexpr std::size_t largest_struct = 4096;

inline void check_struct_size(const char* name, std::size_t size) {
  require(sizeof(std::size_t) <= size && size <= largest_struct && size % sizeof(std::size_t) == 0, name,
          " has a struct_size of ", size, "; set it to the struct's sizeof.");
}

/// The caller's header may be older or newer than ours. A field that one side lacks counts as 0.
template <class Struct>
Struct known_fields(const char* name, const Struct* from) {
  Struct known{};
  if (from == nullptr) return known;
  std::memcpy(&known.struct_size, from, sizeof known.struct_size);
  check_struct_size(name, known.struct_size);
  std::memcpy(&known, from, std::min(known.struct_size, sizeof known));
  return known;
}

/// As `known_fields`, and refuses any other that is set.
template <class Struct>
Struct read_struct(const char* name, const Struct* from) {
  const Struct known = known_fields(name, from);
  const auto* const bytes = reinterpret_cast<const unsigned char*>(from);
  for (std::size_t i = sizeof known; i < known.struct_size; ++i)
    require(bytes[i] == 0, name, " sets a field that this libhmoe does not know; use a newer one.");
  return known;
}

template <class Struct>
void write_struct(const char* name, Struct value, Struct* to) {
  std::memcpy(&value.struct_size, &given(name, to), sizeof value.struct_size);
  check_struct_size(name, value.struct_size);
  std::memset(to, 0, value.struct_size);
  std::memcpy(to, &value, std::min(value.struct_size, sizeof value));
}

/// C's constants have the values of C++'s.
template <class Enum>
Enum read_enum(const char* name, std::int32_t value, Enum last) {
  detail::require_in_range(name, value, 0, static_cast<std::int64_t>(last));
  return static_cast<Enum>(value);
}

template <class T>
T or_default(T value, T usual) {
  return value == 0 ? usual : value;
}

inline detail::time_span read_timeout(double seconds) {
  return detail::time_span(or_default(seconds, detail::time_span(detail::default_timeout).count()));
}

/// Calls `visitor` with a value of the type.
template <class Visitor>
auto with_type(const char* name, hmoe_type type, const Visitor& visitor) {
  require(HMOE_FLOAT32 <= type && type <= HMOE_BYTE, name, " has the type ", type,
          ", which is no hmoe_type.");
  if (type == HMOE_INT32) return visitor(std::int32_t{});
  if (type == HMOE_INT64) return visitor(std::int64_t{});
  if (type == HMOE_BYTE) return visitor(std::byte{});
  return detail::with_element(static_cast<detail::element_type>(type), visitor);
}

template <class T>
constexpr hmoe_type c_type_of() {
  using plain = std::remove_const_t<T>;
  if constexpr (element<T>)
    return static_cast<hmoe_type>(detail::type_of<T>);
  else
    return std::is_same_v<plain, std::byte>    ? HMOE_BYTE
           : sizeof(T) == sizeof(std::int32_t) ? HMOE_INT32
                                               : HMOE_INT64;
}

inline const char* name_of_type(hmoe_type type) {
  constexpr std::array names{"float32", "float16", "bfloat16", "int32", "int64", "bytes"};
  return 0 <= type && type < std::ssize(names) ? names[type] : "no hmoe_type";
}

inline void check_floating(const char* name, hmoe_type type) {
  require(HMOE_FLOAT32 <= type && type <= HMOE_BFLOAT16, name, " is of ", name_of_type(type),
          "; it must be of float32, float16 or bfloat16.");
}

inline bool absent(const hmoe_matrix& view) {
  return view.data == nullptr && view.rows == 0 && view.columns == 0;
}

inline void check_type(const char* name, const hmoe_matrix& view, hmoe_type type) {
  require(view.type == type || absent(view), name, " is of ", name_of_type(view.type), "; it must be of ",
          name_of_type(type), ".");
}

template <class T>
matrix_view<T> read_matrix(const char* name, const hmoe_matrix& view) {
  check_type(name, view, c_type_of<T>());
  return {static_cast<T*>(view.data), view.rows, view.columns, or_default(view.stride, view.columns)};
}

template <class T>
vector_view<T> read_vector(const char* name, const hmoe_matrix& view) {
  require(view.rows == 1 || absent(view), name, " has ", view.rows, " rows; a vector is one row.");
  return {read_matrix<T>(name, view).data, view.columns};
}

inline any_view read_view(const char* name, const hmoe_matrix& view, hmoe_type type) {
  return with_type(name, type, [&]<class T>(T) { return any_view(read_matrix<T>(name, view)); });
}

inline any_view read_floating(const char* name, const hmoe_matrix* view) {
  check_floating(name, given(name, view).type);
  return read_view(name, *view, view->type);
}

template <class T>
hmoe_matrix to_c(matrix_view<T> view) {
  if (view.columns == 0) return {};
  return {const_cast<std::remove_const_t<T>*>(view.data), view.rows, view.columns, c_type_of<T>(),
          view.stride};
}

inline exchange_options read_exchange(const hmoe_exchange_options* from, int ranks) {
  const hmoe_exchange_options options = read_struct("the exchange's options", from);
  const std::int32_t* const labels = options.node_labels;
  return {.algorithm = read_enum("algorithm", options.algorithm, algorithm::rail),
          .topology = labels == nullptr ? topology() : topology::from_labels({labels, labels + ranks}),
          .timeout = read_timeout(options.timeout),
          .windows = options.no_windows == 0,
          .network_message_bytes = options.network_message_bytes};
}

}  // namespace hmoe::c
