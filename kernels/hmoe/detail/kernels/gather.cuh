// Combine: a warp sums a piece of the rows at a token's addresses, in float32 and in order.
#pragma once

#include <cstddef>
#include <cstdint>

#include <hmoe/detail/kernels/packs.cuh>

namespace hmoe::detail::kernels {

/// Two packs of three rows at a time: six 16-byte loads in flight, within 64 registers.
inline constexpr int gathered_packs = 2;
inline constexpr int gathered_rows = 3;
inline constexpr int gathered_piece_bytes = warp_size * gathered_packs * widest_load;

template <class T, bool Aligned>
class lane_sum {
 public:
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

  __device__ void store(T* row) {
    if (empty_) fill(0);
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

template <class T, bool Aligned>
__global__ void __launch_bounds__(most_row_threads) gather_rows(gather_job job, std::int64_t pieces) {
  if (is_halted(job.where)) return;
  using operand = typename lane_sum<T, Aligned>::operand;
  // Element-wise loads need a register each while in flight.
  constexpr int rows_at_once = Aligned ? gathered_rows : 1;
  for (std::int64_t index = warp_index(); index < job.where.items * pieces; index += warp_count()) {
    const piece_of work(index, pieces);
    lane_sum<T, Aligned> sum(work.piece, static_cast<int>(job.output.width));
    for (int first = 0; first < job.where.per_item; first += warp_size) {
      warp_addresses sources(job.where, job.places, work.item, first);
      if (sources.any_failed()) sum.fail();
      while (sources.any()) {
        operand terms[rows_at_once];
        int loaded = 0;
#pragma unroll
        for (int i = 0; i < rows_at_once; ++i) {
          if (!sources.any()) continue;
          if (job.weighted) terms[i].weight = sources.next_weight();
          sum.load(terms[i], sources.take_row());
          ++loaded;
        }
#pragma unroll
        for (int i = 0; i < rows_at_once; ++i) {
          if (i < loaded) sum.add(terms[i]);
        }
      }
    }
    if (job.addend.data != nullptr) {
      operand term;
      sum.load(term, job.addend.row<std::byte>(work.item));
      sum.add(term);
    }
    sum.store(job.output.row<T>(work.item));
  }
}

}  // namespace hmoe::detail::kernels
