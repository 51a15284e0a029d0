#include "arrays/safetensors.hpp"

#include <cstring>
#include <map>
#include <nlohmann/json.hpp>

namespace hmoe::bench {
namespace {

/// Room for a whole checkpoint's list of tensors, so that one is refused for what it is.
constexpr std::int64_t longest_tensor_list = std::int64_t{16} << 20;

/// A file starts with a 64-bit length, and then a JSON object of that length with a key for each tensor.
nlohmann::json read_tensor_list(input_file& file) {
  file.require(file.bytes_left() > 0, "is empty.");
  std::int64_t length = 0;
  const std::string start = file.read(sizeof length, "its header's length");
  std::memcpy(&length, start.data(), sizeof length);
  file.require(0 < length && length <= longest_tensor_list,
               "is not a safetensors file; save the tensor with safetensors.torch.save_file.");
  nlohmann::json tensors =
      nlohmann::json::parse(file.read(length, "its header"), nullptr, /*allow_exceptions=*/false);
  file.require(tensors.is_object(), "has a damaged header: it is not a JSON object.");
  tensors.erase("__metadata__");
  return tensors;
}

bool is_size_list(const nlohmann::json& list) {
  return list.is_array() && list.size() <= most_dimensions &&
         std::all_of(list.begin(), list.end(), [](const nlohmann::json& size) {
           return size.is_number_unsigned() && size.get<std::int64_t>() >= 0;
         });
}

}  // namespace

array_header read_safetensors_header(input_file& file) {
  nlohmann::json tensors = read_tensor_list(file);
  file.require(tensors.size() == 1, "holds ", tensors.size(),
               " tensors; it must hold one. Save each array to a file of its own.");
  nlohmann::json& tensor = tensors.front();
  file.require(tensor.is_object() && tensor["dtype"].is_string() && is_size_list(tensor["shape"]) &&
                   is_size_list(tensor["data_offsets"]),
               "has a damaged header: a tensor needs a dtype, a shape and data_offsets.");
  const auto offsets = tensor["data_offsets"].get<extents>();
  file.require(offsets.size() == 2 && offsets[0] == 0, "has a damaged header: its data_offsets are ",
               to_text(offsets), ".");
  file.require(offsets[1] == file.bytes_left(),
               offsets[1] > file.bytes_left() ? "is truncated" : "is too long", ": its header gives ",
               offsets[1], " bytes of data, but ", file.bytes_left(), " follow.");

  const std::map<std::string, std::string> types{
      {"BF16", "bfloat16"}, {"F16", "f2"}, {"F32", "f4"}, {"F64", "f8"}, {"BOOL", "b1"},
      {"I8", "i1"},         {"I16", "i2"}, {"I32", "i4"}, {"I64", "i8"}, {"U8", "u1"},
      {"U16", "u2"},        {"U32", "u4"}, {"U64", "u8"}};
  const auto type = types.find(tensor["dtype"].get<std::string>());
  constexpr std::size_t longest_quoted_dtype = 32;
  file.require(type != types.end(), "has the dtype ",
               tensor["dtype"].dump(-1, ' ', true).substr(0, longest_quoted_dtype),
               "; it must be BF16, F16, F32, F64, an integer or BOOL. Convert it with tensor.float().");
  return {.dtype = type->first, .type = type->second, .shape = tensor["shape"].get<extents>()};
}

}  // namespace hmoe::bench
