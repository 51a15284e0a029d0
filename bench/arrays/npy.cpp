#include "arrays/npy.hpp"

#include <algorithm>
#include <charconv>
#include <cstring>
#include <string_view>
#include <type_traits>

namespace hmoe::bench {
namespace {

constexpr std::string_view npy_magic = "\x93NUMPY";
/// NumPy's own limit.
constexpr std::int64_t longest_header = 10000;
/// The data starts at a multiple of this.
constexpr std::size_t header_alignment = 64;

/// The header is a Python dictionary. This gives it without blanks, and with one kind of quote.
std::string read_dictionary(input_file& file) {
  const std::string start = file.read(std::min(file.bytes_left(), std::ssize(npy_magic)), "its signature");
  file.require(!start.empty(), "is empty.");
  file.require(!start.starts_with("PK"),
               "is a zip archive, as np.savez and torch.save write; save the array with np.save.");
  file.require(npy_magic.starts_with(start), "is not a .npy file; save the array with np.save.");
  const int version = static_cast<unsigned char>(file.read(2, "its version")[0]);
  file.require(1 <= version && version <= 3, "has .npy version ", version, "; 1 to 3 are known.");
  const std::string length_bytes = file.read(version == 1 ? 2 : 4, "its header's length");
  std::int64_t length = 0;
  std::memcpy(&length, length_bytes.data(), length_bytes.size());
  file.require(length <= longest_header, "has a header of ", length, " bytes; the limit is ", longest_header,
               ".");

  std::string dictionary = file.read(length, "its header");
  std::erase_if(dictionary, [](char c) { return c <= ' ' || c > '~'; });
  std::ranges::replace(dictionary, '"', '\'');
  return dictionary;
}

}  // namespace

array_header read_npy_header(input_file& file) {
  const std::string dictionary = read_dictionary(file);
  // The key's value, from after `opening` up to any character of `closing`.
  const auto field = [&](const std::string& key, const char* opening, const char* closing) {
    const std::string lead = "'" + key + "':" + opening;
    const std::size_t start = dictionary.find(lead);
    const std::size_t end =
        start == std::string::npos ? start : dictionary.find_first_of(closing, start + lead.size());
    file.require(end != std::string::npos, "has a damaged header: it gives no ", key, ".");
    return dictionary.substr(start + lead.size(), end - start - lead.size());
  };

  file.require(dictionary.find("'descr':[") == std::string::npos,
               "holds records; it must hold plain numbers.");
  const std::string order = field("fortran_order", "", ",}");
  file.require(order == "True" || order == "False", "has a damaged header: fortran_order is ", order, ".");
  const std::string dtype = field("descr", "'", "'");  // such as "<f4": byte order, kind and size
  array_header header{.dtype = dtype,
                      .type = dtype.substr(dtype.find_first_of("<>|=") == 0 ? 1 : 0),
                      .big_endian = dtype.starts_with('>'),
                      .fortran_order = order == "True"};

  const std::string shape = field("shape", "(", ")");
  for (const char *next = shape.data(), *end = next + shape.size(); next != end;) {
    std::int64_t extent = 0;
    const auto [after, failure] = std::from_chars(next, end, extent);
    file.require(failure == std::errc{} && extent >= 0 && (after == end || *after == ',') &&
                     header.shape.size() < most_dimensions,
                 "has a damaged header: its shape is (", shape, ").");
    header.shape.push_back(extent);
    next = after == end ? end : after + 1;
  }
  return header;
}

template <class T>
std::string to_npy(const array<T>& data) {
  std::string header = text("{'descr': '<", std::is_integral_v<T> ? 'i' : 'f', sizeof(T),
                            "', 'fortran_order': False, 'shape': ", to_text(data.shape), ", }");
  std::string bytes = text(npy_magic, '\1', '\0');
  std::uint16_t length = 0;
  while ((bytes.size() + sizeof length + header.size() + 1) % header_alignment != 0) header += ' ';
  header += '\n';
  length = static_cast<std::uint16_t>(header.size());
  bytes.append(reinterpret_cast<const char*>(&length), sizeof length).append(header);
  return bytes.append(reinterpret_cast<const char*>(data.values.data()), data.values.size() * sizeof(T));
}

template std::string to_npy(const array<float>&);
template std::string to_npy(const array<double>&);
template std::string to_npy(const array<std::int32_t>&);

}  // namespace hmoe::bench
