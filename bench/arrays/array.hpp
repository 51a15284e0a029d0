// The arrays that users give the tools, as .npy or .safetensors files.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace hmoe::bench {

using extents = std::vector<std::int64_t>;

/// As Python prints a shape: "(3, 4)", "(3,)" or "()".
std::string to_text(const extents& shape);

template <class T>
struct array {
  extents shape;
  std::vector<T> values;  ///< In C order.
  bool stored_as_integers = false;
};

/// As "checksum 123", for ranks to compare what they have read.
template <class Values>
std::string checksum(const Values& values) {
  const std::string_view bytes(reinterpret_cast<const char*>(values.data()),
                               values.size() * sizeof(values[0]));
  return "checksum " + std::to_string(std::hash<std::string_view>{}(bytes));
}

/// Reads any boolean, integer or floating-point array of up to 64 bits: the one tensor of a file whose name
/// ends in .safetensors, or else a .npy file in either byte order and either layout. Errors name the file.
///
/// `T` is double, std::int64_t or float. std::int64_t refuses values that are not whole. float is for a
/// model's logits, activations and weights, and refuses values that are really the bits of other numbers.
template <class T>
array<T> read_array(const std::filesystem::path& path);

}  // namespace hmoe::bench
