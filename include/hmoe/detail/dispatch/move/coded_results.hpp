// A quantised combine: the sums in messages between nodes are coded where they lie, and decoded where they
// arrive.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include <hmoe/detail/dispatch/move/transfer.hpp>

namespace hmoe::detail {

/// What the sums are, and what they become.
struct result_coding {
  row_format format = row_format::none;
  std::int64_t width = 0;
  element_type type = element_type::f32;
  std::int64_t stride = 0;  // it has room for either
  bool widened = false;     // from float16
};

/// By row and column. A format whose scales are powers of two rounds float16's largest values up to 65,536,
/// which that type would make infinite. Partial sums that are larger still are the caller's own.
struct keep_in_float16 {
  static constexpr float largest = 65504;
  static constexpr float rounded_up = 65536;

  matrix_view<std::byte> rows;
  divisor width;

  HMOE_HOST_DEVICE void operator()(std::int64_t i) const {
    const auto [row, column] = split_index(i, width);
    float& value = reinterpret_cast<float*>(rows.row(row))[column];
    if (value == rounded_up || value == -rounded_up) value = value > 0 ? largest : -largest;
  }
};

template <class Backend>
void encode_results(rank_context<Backend>& ranks, Backend& on, const result_coding& how, std::byte* first,
                    std::int64_t rows) {
  const std::int64_t row_bytes = coded_row_bytes(how.format, how.width);
  scratch_frame frame(ranks.scratch());
  // Whole powers of two, so that the chance differences between steps do not make the scratch space grow.
  std::byte* const coded =
      frame.take<std::byte>(std::bit_ceil<std::uint64_t>(rows * row_bytes), "a quantised combine").data;
  quantize_rows(on, quantize_job{.where = {nullptr, rows, 1},
                                 .places = places_of({coded, rows, row_bytes}),
                                 .source = {first, rows, how.width, how.stride, how.type},
                                 .format = how.format});
  on.copy(first, coded, rows * row_bytes);
}

template <class Backend>
void decode_results(rank_context<Backend>& ranks, Backend& on, const result_coding& how, std::byte* first,
                    std::int64_t rows) {
  const coded_layout layout = coded_layout::of(how.format, how.width);
  scratch_frame frame(ranks.scratch());
  std::byte* const coded =
      frame.take<std::byte>(std::bit_ceil<std::uint64_t>(rows * layout.bytes()), "a quantised combine").data;
  on.copy(coded, first, rows * layout.bytes());
  decode_rows(on, decode_job{parts_of(coded, rows, layout, how.format),
                             {first, rows, how.width, how.stride, how.type}});
  if (how.widened) run(on, each(rows * how.width, keep_in_float16{{first, rows, how.stride}, how.width}));
}

template <class Backend>
void quantize_tokens(Backend& on, const quantize_job& job) {
  quantize_rows(on, job);
}

/// Everything that compiles a format.
template <class Backend>
struct row_coder {
  void (*quantize)(Backend&, const quantize_job&);
  void (*encode)(rank_context<Backend>&, Backend&, const result_coding&, std::byte*, std::int64_t);
  void (*decode)(rank_context<Backend>&, Backend&, const result_coding&, std::byte*, std::int64_t);
};

}  // namespace hmoe::detail
