// A lane's part of a sum of float16 rows whose partial sums are float32.
#pragma once

#include <cstddef>
#include <cstdint>

#include <hmoe/detail/kernels/packs.cuh>

namespace hmoe::detail::kernels {

/// A lane sums one pack of float16, which is two of float32.
inline constexpr int wide_lane_columns = widest_load / sizeof(float16);
inline constexpr int wide_piece_columns = warp_size * wide_lane_columns;

template <bool Aligned>
class wide_lane_sum {
  using halves = pack<float16, Aligned>;
  using floats = pack<float, Aligned>;

 public:
  static constexpr bool is_aligned = Aligned;
  static constexpr bool has_wide_terms = true;

  /// A float16 term has its bits in `low`.
  struct operand {
    floats low, high;
    float weight = 1;
    bool wide = false;
  };

  __device__ wide_lane_sum(std::int64_t piece, int width)
      : start_(static_cast<int>(piece) * wide_piece_columns + lane_index() * wide_lane_columns),
        width_(width) {
    fill(sum_start);
  }

  __device__ void load(operand& into, const std::byte* row) const {
    if (into.wide) {
      into.low.load(reinterpret_cast<const float*>(row), start_, width_);
      into.high.load(reinterpret_cast<const float*>(row), start_ + floats::size, width_);
      return;
    }
    halves narrow;
    narrow.load(reinterpret_cast<const float16*>(row), start_, width_);
    into.low = bits_as<floats>(narrow);
  }

  __device__ void add(const operand& term) {
    empty_ = false;
    const auto narrow = bits_as<halves>(term.low);
#pragma unroll
    for (int i = 0; i < floats::size; ++i) {
      low_[i] = __fmaf_rn(term.weight, term.wide ? term.low[i] : narrow[i], low_[i]);
      high_[i] = __fmaf_rn(term.weight, term.wide ? term.high[i] : narrow[floats::size + i], high_[i]);
    }
  }

  __device__ void fail() {
    empty_ = false;
    fill(failed_value());
  }

  __device__ void store(std::byte* output, bool wide) {
    if (empty_) fill(0);
    if (wide) {
      floats::rounded(low_).store(reinterpret_cast<float*>(output), start_, width_);
      floats::rounded(high_).store(reinterpret_cast<float*>(output), start_ + floats::size, width_);
      return;
    }
    float all[halves::size];
#pragma unroll
    for (int i = 0; i < floats::size; ++i) {
      all[i] = low_[i];
      all[floats::size + i] = high_[i];
    }
    halves::rounded(all).store(reinterpret_cast<float16*>(output), start_, width_);
  }

 private:
  __device__ void fill(float value) {
#pragma unroll
    for (int i = 0; i < floats::size; ++i) low_[i] = high_[i] = value;
  }

  int start_;
  int width_;
  bool empty_ = true;
  float low_[floats::size];
  float high_[floats::size];
};

}  // namespace hmoe::detail::kernels
