// A lane's part of a sum of rows that all have the output's type.
#pragma once

#include <cstddef>
#include <cstdint>

#include <hmoe/detail/kernels/packs.cuh>

namespace hmoe::detail::kernels {

/// Packs of each row. With `gathered_rows`, they set how many loads are in flight.
inline constexpr int gathered_packs = 2;
inline constexpr int gathered_piece_bytes = warp_size * gathered_packs * widest_load;

template <class T, bool Aligned>
class lane_sum {
 public:
  static constexpr bool is_aligned = Aligned;
  static constexpr bool has_wide_terms = false;

  using packed = pack<T, Aligned>;
  struct operand {
    packed packs[gathered_packs];
    float weight = 1;
  };

  __device__ lane_sum(std::int64_t piece, int width)
      : start_((static_cast<int>(piece) * gathered_packs * warp_size + lane_index()) * packed::size),
        width_(width) {
    fill(sum_start);
  }

  __device__ void load(operand& into, const std::byte* row) const {
#pragma unroll
    for (int p = 0; p < gathered_packs; ++p)
      into.packs[p].load(reinterpret_cast<const T*>(row), column(p), width_);
  }

  __device__ void add(const operand& term) {
    empty_ = false;
#pragma unroll
    for (int p = 0; p < gathered_packs; ++p) {
#pragma unroll
      for (int i = 0; i < packed::size; ++i)
        sums_[p][i] = __fmaf_rn(term.weight, term.packs[p][i], sums_[p][i]);
    }
  }

  __device__ void fail() {
    empty_ = false;
    fill(failed_value());
  }

  __device__ void store(std::byte* output, bool /*wide*/) {
    if (empty_) fill(0);
    T* const row = reinterpret_cast<T*>(output);
#pragma unroll
    for (int p = 0; p < gathered_packs; ++p) packed::rounded(sums_[p]).store(row, column(p), width_);
  }

 private:
  __device__ int column(int p) const { return start_ + p * warp_size * packed::size; }
  __device__ void fill(float value) {
#pragma unroll
    for (int i = 0; i < gathered_packs * packed::size; ++i) sums_[i / packed::size][i % packed::size] = value;
  }

  int start_;
  int width_;
  bool empty_ = true;
  float sums_[gathered_packs][packed::size];
};

}  // namespace hmoe::detail::kernels
