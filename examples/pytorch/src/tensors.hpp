// Tensors cross between PyTorch and hmoe as DLPack capsules, so nothing is copied and PyTorch is not linked.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <type_traits>

#include <hmoe/core/element.hpp>
#include <hmoe/core/view.hpp>

namespace hmoe_torch {

namespace nb = nanobind;

using tensor = nb::ndarray<>;

inline constexpr nb::dlpack::device cpu{nb::device::cpu::value, 0};

template <class T>
constexpr nb::dlpack::dtype dtype_of() {
  using code = nb::dlpack::dtype_code;
  constexpr std::uint8_t bits = 8 * sizeof(T);
  if constexpr (std::is_same_v<T, hmoe::bfloat16>)
    return {static_cast<std::uint8_t>(code::Bfloat), bits, 1};
  else if constexpr (std::is_same_v<T, hmoe::float16>)
    return {static_cast<std::uint8_t>(code::Float), bits, 1};
  else
    return nb::dtype<T>();
}

inline void require(bool holds, const char* name, const char* problem) {
  if (!holds) throw std::invalid_argument(std::string("hmoe: ") + name + " " + problem + ".");
}

template <class T>
void require_dtype(const char* name, const tensor& given) {
  if (given.dtype() == dtype_of<T>()) return;
  const char* const kind = std::is_integral_v<T>               ? "int"
                           : std::is_same_v<T, hmoe::bfloat16> ? "bfloat"
                                                               : "float";
  throw std::invalid_argument(std::string("hmoe: ") + name + " has the wrong dtype; it must be " + kind +
                              std::to_string(dtype_of<T>().bits) + ".");
}

/// Calls `visitor` with a value of the tensor's element type.
template <class Visitor>
auto with_element(const char* name, const tensor& given, const Visitor& visitor) {
  if (given.dtype() == dtype_of<hmoe::bfloat16>()) return visitor(hmoe::bfloat16{});
  if (given.dtype() == dtype_of<hmoe::float16>()) return visitor(hmoe::float16{});
  require(given.dtype() == dtype_of<float>(), name, "must be float32, bfloat16 or float16");
  return visitor(float{});
}

/// `None` gives an empty view.
template <class T>
hmoe::matrix_view<T> matrix(const char* name, const tensor& given) {
  if (!given.is_valid()) return {};
  require_dtype<T>(name, given);
  require(given.ndim() == 2, name, "must have 2 dimensions");
  const auto rows = static_cast<std::int64_t>(given.shape(0));
  const auto columns = static_cast<std::int64_t>(given.shape(1));
  require(rows == 0 || columns <= 1 || given.stride(1) == 1, name, "must have contiguous rows");
  return {static_cast<T*>(given.data()), rows, columns, rows > 1 ? given.stride(0) : columns};
}

template <class T>
hmoe::vector_view<T> vector(const char* name, const tensor& given) {
  if (!given.is_valid()) return {};
  require_dtype<T>(name, given);
  require(given.ndim() == 1 && (given.size() <= 1 || given.stride(0) == 1), name,
          "must be contiguous, with 1 dimension");
  return {static_cast<T*>(given.data()), static_cast<std::int64_t>(given.size())};
}

/// Makes a `T` in a Python object, for a tensor to keep alive. Needs the GIL, as `lend` does.
template <class T, class... Arguments>
nb::capsule keep(const Arguments&... arguments) {
  return nb::capsule(new T(arguments...), [](void* kept) noexcept { delete static_cast<T*>(kept); });
}

template <class T>
nb::object lend(hmoe::matrix_view<T> view, nb::dlpack::device device, nb::handle owner) {
  using plain = std::remove_const_t<T>;
  const tensor lent(const_cast<plain*>(view.data),
                    {static_cast<std::size_t>(view.rows), static_cast<std::size_t>(view.columns)}, owner,
                    {view.stride, 1}, dtype_of<plain>(), device.device_type, device.device_id);
  return nb::cast(lent, nb::rv_policy::reference);
}

template <class T>
nb::object lend(hmoe::vector_view<T> view, nb::dlpack::device device, nb::handle owner) {
  using plain = std::remove_const_t<T>;
  const tensor lent(const_cast<plain*>(view.data), {static_cast<std::size_t>(view.size)}, owner, {1},
                    dtype_of<plain>(), device.device_type, device.device_id);
  return nb::cast(lent, nb::rv_policy::reference);
}

}  // namespace hmoe_torch
