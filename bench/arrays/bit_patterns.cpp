#include "arrays/bit_patterns.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <set>

#include <hmoe/core/element.hpp>

namespace hmoe::bench {
namespace {

/// As bits, every bfloat16 from 2^-64 to 2^64 in size is at least this far from 0, signed or not, and so is
/// every float16 from 0.008 to 480. No logit, activation or weight is.
constexpr int least_pattern = 0x1f80;
constexpr int fp8_sign_bit = 0x80;
constexpr const char* sixteen_bit_types = "bfloat16 or float16";
constexpr const char* save_the_values =
    " numbers. Save the values themselves: convert the tensor with .float(), or save bfloat16 as a "
    ".safetensors file.";

template <class Narrow, class Bits>
float value_of(Bits bits) {
  return static_cast<float>(std::bit_cast<Narrow>(bits));
}

/// Whether `decode` turns the values into what a model computes: a bulk of one scale that runs smoothly
/// through zero. Decoding true values instead treats them as exponents, which scatters them over many scales,
/// or leaves a gap around zero.
template <class Decode>
bool decodes_to_model_values(const std::vector<float>& values, const Decode& decode) {
  // With fewer values, or fewer different ones of either sign, true values could pass by chance.
  constexpr std::size_t least_values = 48;
  constexpr std::size_t least_distinct = 4;
  // More would tell no more, and take long to sort.
  constexpr std::size_t most_values = std::size_t{1} << 16;
  // A bell curve's sizes have their first and last deciles at 0.19 and 2.4 times their median.
  constexpr float lowest_decile = 1.0F / 16;
  constexpr float highest_decile = 5;
  // A curve that lies mostly on one side of zero has smaller values on the other, but not by more than this.
  constexpr float most_imbalance = 16;
  // If n values cross zero, the smallest is about 2/n of the median; FP8 cannot come much closer than 1/32.
  constexpr float gap_times_count = 16;
  constexpr float narrowest_gap = 1.0F / 32;
  constexpr float widest_gap = 1.0F / 4;

  std::vector<float> decoded;
  float largest = 0;
  for (std::size_t i = 0; i < values.size() && decoded.size() < most_values; ++i) {
    const float value = std::isfinite(values[i]) ? decode(values[i]) : 0;
    if (value == 0 || !std::isfinite(value)) continue;
    decoded.push_back(value);
    largest = std::max(largest, std::abs(value));
  }
  std::vector<float> sizes, positive, negative;
  for (const float value : decoded) {
    if (std::abs(value) == largest) continue;  // it may be a constant that masks experts
    sizes.push_back(std::abs(value));
    (value > 0 ? positive : negative).push_back(std::abs(value));
  }
  if (sizes.size() < least_values) return false;
  for (std::vector<float>* const list : {&sizes, &positive, &negative}) {
    std::ranges::sort(*list);
    if (std::set<float>(list->begin(), list->end()).size() < least_distinct) return false;
  }
  const float median = sizes[sizes.size() / 2];
  const float balance = positive[positive.size() / 2] / negative[negative.size() / 2];
  const auto crossing = static_cast<float>(std::min(positive.size(), negative.size()));
  return sizes[sizes.size() / 10] >= median * lowest_decile &&
         sizes[sizes.size() * 9 / 10] <= median * highest_decile &&
         std::max(balance, 1 / balance) <= most_imbalance &&
         sizes.front() <= median * std::clamp(gap_times_count / crossing, narrowest_gap, widest_gap);
}

bool are_fp8_bits_as_int8(const std::vector<float>& values) {
  const auto byte = [](float value) { return static_cast<std::uint8_t>(static_cast<int>(value)); };
  // E5M2 is the upper half of a float16.
  const auto e5m2 = [&](float value) {
    return value_of<float16>(static_cast<std::uint16_t>(byte(value) << 8));
  };
  return decodes_to_model_values(values, [&](float value) { return value_of<float8_e4m3>(byte(value)); }) ||
         decodes_to_model_values(values, e5m2);
}

/// Whether the values are 16-bit integers, signed or not, that are the bits of ordinary 16-bit floats.
bool are_cast_16_bit_patterns(const std::vector<float>& values) {
  constexpr int size_bits = 0x7fff;
  constexpr int last_ordinary_pattern = 0x5f80;  // 2^64 as bfloat16, and 480 as float16
  constexpr int patterns_per_doubling = 0x80;    // of a bfloat16
  // A case written by hand has few large values, or round ones, or one large offset.
  constexpr std::size_t least_distinct = 4;
  constexpr int round_number = 100;
  // An infinity or a constant that masks experts, and a NaN.
  constexpr std::size_t most_exceptions = 2;

  std::set<int> ordinary;
  std::set<int> exceptions;
  bool all_round = true;
  for (const float value : values) {
    if (std::trunc(value) != value || value < std::numeric_limits<std::int16_t>::min() ||
        value > std::numeric_limits<std::uint16_t>::max())
      return false;
    const int whole = static_cast<int>(value);
    const int size = whole & size_bits;
    if (size == 0) continue;
    if (size < least_pattern) return false;
    (size <= last_ordinary_pattern ? ordinary : exceptions).insert(size);
    all_round = all_round && whole % round_number == 0;
  }
  return ordinary.size() >= least_distinct && exceptions.size() <= most_exceptions && !all_round &&
         *ordinary.rbegin() - *ordinary.begin() >= patterns_per_doubling;
}

/// The types whose bits these integers are, or null. Small integers, as in a case written by hand, are what
/// they seem.
const char* source_of_integers(const std::string& type, const std::vector<float>& values) {
  const auto is_large = [](float value) { return std::abs(value) >= least_pattern; };
  if (type == "u1")
    return std::ranges::any_of(values, [](float value) { return value >= fp8_sign_bit; }) ? "FP8" : nullptr;
  if (type == "i1") return are_fp8_bits_as_int8(values) ? "FP8" : nullptr;
  if (std::ranges::none_of(values, is_large)) return nullptr;
  if (type == "i2" || type == "u2") return sixteen_bit_types;
  // Wider integers may be small logits beside a large one that masks an expert.
  if (std::ranges::all_of(values, [&](float value) { return value == 0 || is_large(value); }))
    return "bfloat16, float16 or float32";
  return are_cast_16_bit_patterns(values) ? sixteen_bit_types : nullptr;
}

float largest_in_size(const std::vector<float>& values) {
  return std::ranges::max(values, {}, [](float value) { return std::abs(value); });
}

}  // namespace

void refuse_bit_patterns(const input_file& file, const array_header& header,
                         const std::vector<float>& values) {
  if (header.holds_integers()) {
    if (const char* const source = source_of_integers(header.type, values)) {
      file.require(false, "holds integers (", header.dtype, ") such as ", largest_in_size(values),
                   ", which look like the bits of ", source, save_the_values);
    }
    return;
  }
  if (are_cast_16_bit_patterns(values)) {
    file.require(false, "holds only whole numbers such as ", largest_in_size(values),
                 ", as a cast from 16-bit integers gives. They look like the bits of ", sixteen_bit_types,
                 save_the_values);
  }
  const auto as_bfloat16 = [](float value) { return value_of<bfloat16>(float16(value).bits); };
  file.require(header.type != "f2" || !decodes_to_model_values(values, as_bfloat16),
               "holds float16 values of both signs but none near zero, which look like the bits of bfloat16",
               save_the_values, " If these are the values, save them as float32.");
}

}  // namespace hmoe::bench
