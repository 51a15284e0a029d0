// Quantises and decodes rows on the host.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <utility>

#include <hmoe/detail/host/quantize_avx2.hpp>
#include <hmoe/detail/host/rows.hpp>

namespace hmoe::detail {

/// A stretch of a row is coded once, stays in the first-level cache, and is copied to each address.
inline constexpr std::int64_t coded_stretch = 8192;

template <class Format, class T>
class row_quantizer {
  using code = typename Format::code;
  static constexpr std::int64_t block = Format::block;
  static constexpr std::int64_t block_bytes = coded_layout::of<Format>(block).code_bytes;

 public:
  row_quantizer(const host_backend& backend, const quantize_job& job)
      : math_(backend),
        avx2_(backend.avx2()),
        job_(job),
        whole_(coded_layout::of<Format>(job.source.width)) {}

  void send(std::int64_t item, bool stream) {
    const address only{0, static_cast<std::int32_t>(item)};
    const std::span<const address> addresses =
        job_.where.all == nullptr ? std::span(&only, 1) : addresses_of(job_.where, item);
    if (std::ranges::none_of(addresses, &address::has_row)) return;
    const T* const values = job_.source.row<const T>(item);
    const T* const next_token = job_.source.row<const T>(std::min(item + 1, job_.where.items - 1));
    const std::int64_t width = job_.source.width;
    measured_ = nullptr;
    // A row's first and last cache lines are shared with its neighbours, so they cannot be written past the
    // cache.
    for (const address at : addresses) {
      if (!stream || !at.has_row()) continue;
      __builtin_prefetch(job_.places.row(at), 1);
      __builtin_prefetch(job_.places.row(at) + whole_.bytes() - 1, 1);
    }
    if constexpr (scales_rows<Format>)
      row_ = Format::scale_row(job_.largest_magnitude > 0 ? job_.largest_magnitude
                                                          : bits_as<float>(largest_of(values, width)));
    for (std::int64_t first = 0; first < width; first += coded_stretch) {
      const coded_layout part =
          code_stretch(values + first, next_token + first, std::min(coded_stretch, width - first));
      const coded_layout before = coded_layout::of<Format>(first);
      for (const address at : addresses) {
        if (!at.has_row()) continue;
        std::byte* const row = job_.places.row(at);
        if (job_.places.in_inboxes()) *job_.places.value(at) = at.weight;
        if (width <= coded_stretch) {
          math_.copy(row, coded_.data(), part.bytes(), stream);
          continue;
        }
        math_.copy(row + before.code_bytes, coded_.data(), part.code_bytes, stream);
        std::memcpy(row + whole_.scales_offset() + before.scale_bytes, &coded_[part.scales_offset()],
                    part.scale_bytes);
        if constexpr (scales_rows<Format>)
          std::memcpy(row + whole_.row_scales_offset(), &row_.stored, sizeof(float));
      }
    }
  }

 private:
  /// With NaN above all else.
  std::uint32_t largest_of(const T* values, std::int64_t count) {
    std::uint32_t largest = 0;
    for (std::int64_t first = 0; first < count; first += coded_stretch) {
      const std::int64_t end = std::min(first + coded_stretch, count);
      const std::int64_t blocks = find_maxima(values + first, end - first);
      for (std::int64_t i = 0; i < blocks; ++i) largest = std::max(largest, maxima_[i]);
      for (std::int64_t i = first + blocks * block; i < end; ++i)
        largest = std::max(largest, formats::magnitude_bits(static_cast<float>(values[i])));
    }
    return largest;
  }

  /// Gives how many leading blocks the vector code can take.
  std::int64_t find_maxima([[maybe_unused]] const T* values, std::int64_t count) {
    const std::int64_t blocks = avx2_ ? count / block : 0;
#ifdef HMOE_DETAIL_AVX2
    if (avx2_ && std::exchange(measured_, values) != values)
      avx2_rows::block_maxima<block>(values, blocks, maxima_.data());
#endif
    return blocks;
  }

  /// Leaves it in `coded_`, laid out as a row of its own.
  coded_layout code_stretch(const T* values, [[maybe_unused]] const T* coming, std::int64_t count) {
    const coded_layout part = coded_layout::of<Format>(count);
    std::byte* const scales = &coded_[part.scales_offset()];
    const std::int64_t vectorized = find_maxima(values, count);
    const formats::row_scaling row = row_;  // a local copy cannot alias the bytes that are written
    std::int64_t scaled = 0;
#ifdef HMOE_DETAIL_AVX2
    if (avx2_)
      scaled =
          avx2_rows::scale_blocks(Format{}, maxima_.data(), vectorized, row, scales, multipliers_.data());
#endif
    std::uint32_t largest = 0;
    for (std::int64_t i = 0; i < vectorized; ++i) largest = std::max(largest, maxima_[i]);
    for (std::int64_t i = scaled; i < vectorized; ++i) {
      const auto [stored, multiplier] = Format::scale_block(bits_as<float>(maxima_[i]), row);
      multipliers_[i] = multiplier;
      std::memcpy(scales + i * block_scale_bytes<Format>, &stored, block_scale_bytes<Format>);
    }
#ifdef HMOE_DETAIL_AVX2
    if (avx2_)
      avx2_rows::encode_blocks<code, block>(values, coming, vectorized, multipliers_.data(), coded_.data());
#endif
    // The vector code takes only whole blocks of finite values.
    for (std::int64_t i = largest < float_infinity_bits ? vectorized : 0; i * block < count; ++i) {
      if (i >= vectorized || maxima_[i] >= float_infinity_bits)
        code_block(values + i * block, std::min(block, count - i * block), i, scales);
    }
    if constexpr (scales_rows<Format>)
      std::memcpy(&coded_[part.row_scales_offset()], &row_.stored, sizeof(float));
    return part;
  }

  void code_block(const T* values, std::int64_t count, std::int64_t index, std::byte* scales) {
    std::uint32_t largest = 0;
    for (std::int64_t i = 0; i < count; ++i)
      largest = with_magnitude<Format>(largest, static_cast<float>(values[i]));
    const block_coder<Format> coder(largest, row_);
    std::memcpy(scales + index * block_scale_bytes<Format>, &coder.scaling.stored, block_scale_bytes<Format>);
    constexpr std::int64_t per_byte = block / block_bytes;
    std::byte* const codes = &coded_[index * block_bytes];
    std::fill_n(codes, ceil_div(count, per_byte), std::byte{0});
    for (std::int64_t i = 0; i < count; ++i)
      codes[i / per_byte] |= static_cast<std::byte>(code::encode(coder.scaled(static_cast<float>(values[i])))
                                                    << (i % per_byte * code::bits));
  }

  row_math math_;
  bool avx2_;
  const quantize_job& job_;
  coded_layout whole_;
  formats::row_scaling row_;
  const T* measured_ = nullptr;  // the stretch of `maxima_`
  std::array<std::uint32_t, coded_stretch / block> maxima_{};
  std::array<float, coded_stretch / block> multipliers_{};
  alignas(coded_layout::alignment)
      std::array<std::byte, coded_layout::of<Format>(coded_stretch).bytes()> coded_{};
};

// The backend is a template parameter so that only programs that use a format compile them.
template <std::same_as<host_backend> Backend>
void quantize_rows(Backend& backend, const quantize_job& job) {
  if (job.failure.fill_if(nullptr, 0, 1)) return;
  const bool stream =
      job.places.in_inboxes() && worth_streaming(job.where.items * job.where.per_item,
                                                 coded_layout::of(job.format, job.source.width).bytes());
  parallel_runs(backend, job.where.items, grain_for(job.source.row_bytes()),
                [&](std::int64_t first, std::int64_t last) {
                  with_format(job.format, [&]<class Format>(Format) {
                    with_element(job.source.type, [&]<class T>(T) {
                      row_quantizer<Format, T> quantizer(backend, job);
                      for (std::int64_t item = first; item < last; ++item) quantizer.send(item, stream);
                    });
                  });
                  row_math::finish_copies();
                });
}

template <class Format, class T>
void decode_run(const row_math& math, const decode_job& job, std::int64_t first_row, std::int64_t last_row) {
  using code = typename Format::code;
  constexpr std::int64_t stretch = 1024;
  // With a scale up to this, no product needs limiting. The 2 is for int8's code of -128.
  constexpr float safe_scale = largest_finite<T> / (2 * code::largest);
  std::array<float, 1 << code::bits> meanings{};
  for (std::uint32_t i = 0; i < meanings.size(); ++i) meanings[i] = code::decode(i);
  std::array<float, stretch> values{};
  const term decoded = term::of(values.data(), 1);
  for (std::int64_t row = first_row; row < last_row; ++row) {
    const std::byte* const codes = job.source.codes.row(row);
    for (std::int64_t first = 0; first < job.output.width; first += stretch) {
      const std::int64_t count = std::min(stretch, job.output.width - first);
      const auto meaning = [&](std::int64_t i) { return meanings[code_at<code>(codes, first + i)]; };
      for (std::int64_t start = 0; start < count; start += Format::block) {
        const float scale = job.scale<Format>(row, (first + start) / Format::block);
        const std::int64_t end = std::min(start + Format::block, count);
        if (std::abs(scale) <= safe_scale) {
          for (std::int64_t i = start; i < end; ++i) values[i] = meaning(i) * scale;
        } else {
          for (std::int64_t i = start; i < end; ++i) values[i] = decoded_value<T>(meaning(i), scale);
        }
      }
      math.sum<float>(std::span(&decoded, 1), count, job.output.row<T>(row) + first);
    }
  }
}

template <std::same_as<host_backend> Backend>
void decode_rows(Backend& backend, const decode_job& job) {
  const row_math math(backend);
  parallel_runs(backend, job.output.rows, grain_for(job.output.row_bytes()),
                [&](std::int64_t first, std::int64_t last) {
                  with_format(job.source.format, [&]<class Format>(Format) {
                    with_element(job.output.type,
                                 [&]<class T>(T) { decode_run<Format, T>(math, job, first, last); });
                  });
                });
}

}  // namespace hmoe::detail
