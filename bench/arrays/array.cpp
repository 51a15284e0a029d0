#include "arrays/array.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <type_traits>

#include <hmoe/core/element.hpp>

#include "arrays/bit_patterns.hpp"
#include "arrays/npy.hpp"
#include "arrays/safetensors.hpp"

namespace hmoe::bench {
namespace {

static_assert(std::endian::native == std::endian::little);

template <class T, class Stored>
T convert(Stored stored, const input_file& file) {
  if constexpr (std::is_class_v<Stored>) {
    return convert<T>(static_cast<float>(stored), file);
  } else {
    if constexpr (std::is_integral_v<T> && std::is_floating_point_v<Stored>) {
      file.require(std::trunc(stored) == stored && std::abs(stored) < 0x1p63, "holds ", stored,
                   "; it must hold whole numbers.");
    }
    return static_cast<T>(stored);  // NOLINT(bugprone-signed-char-misuse): int8 is a number here
  }
}

template <class T, class Stored>
std::vector<T> read_values(input_file& file, const array_header& header) {
  const std::int64_t count = checked_element_count(file, header.shape);
  const std::string what = "a " + header.dtype + " array of shape " + to_text(header.shape);
  std::string bytes = file.read(count * std::int64_t{sizeof(Stored)}, what);
  file.require(file.bytes_left() == 0, "has ", file.bytes_left(), " bytes more than ", what,
               " needs; was it saved to twice?");
  std::vector<T> values(count);
  for (std::size_t i = 0; i < values.size(); ++i) {
    char* const first = &bytes[i * sizeof(Stored)];
    if (header.big_endian) std::reverse(first, first + sizeof(Stored));
    Stored stored;
    std::memcpy(&stored, first, sizeof stored);
    values[i] = convert<T>(stored, file);
  }
  return values;
}

template <class T>
std::vector<T> read_any_dtype(input_file& file, const array_header& header) {
  const std::string& type = header.type;
  if (type == "bfloat16") return read_values<T, bfloat16>(file, header);
  if (type == "f2") return read_values<T, float16>(file, header);
  if (type == "f4") return read_values<T, float>(file, header);
  if (type == "f8") return read_values<T, double>(file, header);
  if (type == "i1") return read_values<T, std::int8_t>(file, header);
  if (type == "i2") return read_values<T, std::int16_t>(file, header);
  if (type == "i4") return read_values<T, std::int32_t>(file, header);
  if (type == "i8") return read_values<T, std::int64_t>(file, header);
  if (type == "u1" || type == "b1") return read_values<T, std::uint8_t>(file, header);
  if (type == "u2") return read_values<T, std::uint16_t>(file, header);
  if (type == "u4") return read_values<T, std::uint32_t>(file, header);
  file.require(type != "V2", "has the dtype ", header.dtype,
               ", which is how NumPy saves bfloat16. Convert it with astype(np.float32), or save it as a "
               ".safetensors file.");
  file.require(
      type == "u8", "has the dtype ", header.dtype,
      "; it must be float16, float32, float64, an integer or bool. Convert it with astype(np.float32).");
  return read_values<T, std::uint64_t>(file, header);
}

/// Reorders values whose first index runs fastest, so that the last does.
template <class T>
std::vector<T> to_c_order(const std::vector<T>& values, const extents& shape) {
  std::vector<T> ordered(values.size());
  for (std::int64_t from = 0; from < std::ssize(values); ++from) {
    std::int64_t to = 0;
    std::int64_t rest = from;
    for (const std::int64_t extent : shape) {
      to = to * extent + rest % extent;
      rest /= extent;
    }
    ordered[to] = values[from];
  }
  return ordered;
}

}  // namespace

std::string to_text(const extents& shape) {
  std::string text = "(";
  for (const std::int64_t extent : shape) text += (text.size() > 1 ? ", " : "") + std::to_string(extent);
  return text + (shape.size() == 1 ? ",)" : ")");
}

template <class T>
array<T> read_array(const std::filesystem::path& path) {
  input_file file(path);
  const array_header header =
      path.extension() == ".safetensors" ? read_safetensors_header(file) : read_npy_header(file);
  std::vector<T> values = read_any_dtype<T>(file, header);
  if constexpr (std::is_same_v<T, float>) refuse_bit_patterns(file, header, values);
  return {header.shape, header.fortran_order ? to_c_order(values, header.shape) : std::move(values),
          header.holds_integers()};
}

template array<float> read_array(const std::filesystem::path&);
template array<double> read_array(const std::filesystem::path&);
template array<std::int64_t> read_array(const std::filesystem::path&);

}  // namespace hmoe::bench
