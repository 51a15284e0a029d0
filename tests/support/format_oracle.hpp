// The row formats as docs/formats.md defines them, by search rather than by bit tricks.
#pragma once

#include <bit>
#include <cfloat>
#include <cstdint>
#include <span>

#include <hmoe/core/row_format.hpp>

#include "support/formats.hpp"

namespace hmoe::test {

/// Rows of one format, part by part.
struct defined_rows {
  row_format format;
  float given_largest = 0;
  std::vector<std::uint8_t> codes{}, scales{};
  std::vector<float> row_scales{}, decoded{};

  bool narrow() const { return format == row_format::mxfp4 || format == row_format::nvfp4; }
  std::size_t block(std::size_t width) const {
    if (format == row_format::int8) return width;
    if (format == row_format::nvfp4) return 16;
    return format == row_format::mxfp4 || format == row_format::mxfp8 ? 32 : 128;
  }

  /// Of finite values.
  void append(std::span<const float> row) {
    const float whole = given_largest > 0 ? given_largest : largest(row);
    const float g = whole == 0 ? 1 : std::min(2688 / whole, FLT_MAX);
    if (format == row_format::nvfp4) row_scales.push_back(g);
    for (std::size_t first = 0; first < row.size(); first += block(row.size())) {
      const std::span values = row.subspan(first, std::min(block(row.size()), row.size() - first));
      const auto [scale, multiplier] = append_scale(largest(values), g);
      for (std::size_t i = 0; i < values.size(); ++i) {
        const auto [code, meaning] = nearest(values[i] * multiplier);
        decoded.push_back(meaning * scale);
        if (narrow() && i % 2 == 1)
          codes.back() |= code << 4;
        else
          codes.push_back(code);
      }
    }
  }

  void append_padding(std::size_t width) {
    defined_rows sample{format};
    sample.append(std::vector<float>(width));
    codes.resize(codes.size() + sample.codes.size());
    scales.resize(scales.size() + sample.scales.size());
    row_scales.resize(row_scales.size() + sample.row_scales.size());
    decoded.resize(decoded.size() + width);
  }

 private:
  static const float_format& e4m3() {
    static const float_format made = float_format::e4m3();
    return made;
  }
  static float largest(std::span<const float> values) {
    float most = 0;
    for (const float value : values) most = std::max(most, std::abs(value));
    return most;
  }

  std::pair<int, float> nearest(float value) const {
    if (format == row_format::int8)
      return {static_cast<int>(std::nearbyint(value)) & 0xff, std::nearbyint(value)};
    static const float_format e2m1 = float_format::e2m1();
    const float_format& kind = narrow() ? e2m1 : e4m3();
    const int code = kind.nearest(std::abs(value));
    return {code + (std::signbit(value) ? (narrow() ? 0x8 : 0x80) : 0),
            std::copysign(static_cast<float>(kind.values()[code]), value)};
  }

  /// Gives the scale, and what values are multiplied by.
  std::pair<float, float> append_scale(float a, float g) {
    if (format == row_format::int8)
      return {row_scales.emplace_back(a / 127), a == 0 ? 0 : std::min(127 / a, FLT_MAX)};
    if (format == row_format::fp8) {
      a = std::max(a, 0x1p-100F);
      for (int shift = 0; shift < 32; shift += 8)
        scales.push_back(std::bit_cast<std::uint32_t>(a / 448) >> shift);
      return {a / 448, 448 / a};
    }
    if (format == row_format::nvfp4) {
      const auto b =
          static_cast<float>(e4m3().values()[scales.emplace_back(e4m3().nearest(a * (g * (1.0F / 6))))]);
      return {b / g, std::min(1 / (b * (1 / g)), FLT_MAX)};
    }
    const float ratio =
        (format == row_format::fp8_pow2 ? std::max(a, 1e-4F) : a) / (narrow() ? 6.0F : 448.0F);
    int byte = 0;
    while (std::ldexp(1.0, byte - 127) < ratio) ++byte;
    scales.push_back(byte);
    return {std::ldexp(1.0F, byte - 127), std::ldexp(1.0F, 127 - byte)};
  }
};

}  // namespace hmoe::test
