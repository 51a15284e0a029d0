// The row primitives on the host.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <utility>
#include <vector>

#include <hmoe/core/limits.hpp>
#include <hmoe/detail/core/rows.hpp>
#include <hmoe/detail/host/avx2.hpp>
#include <hmoe/detail/host/block_copy.hpp>
#include <hmoe/detail/host/row_math_avx2.hpp>
#include <hmoe/detail/host/steps.hpp>

namespace hmoe::detail {

/// Chooses between the portable and the vector code.
class row_math {
 public:
  explicit row_math(const host_backend& backend) : avx2_(backend.avx2()) {}

  template <class T, bool Mixed = false, class Output>
  void sum(const term* terms, int count, std::int64_t width, Output* output) const {
#ifdef HMOE_DETAIL_AVX2
    if (avx2_) return avx2_rows::sum_rows<T, Mixed>(terms, count, width, output);
#endif
    sum_rows<T, Mixed>(terms, count, 0, width, output);
  }

  template <class T>
  float dot(const T* a, const T* b, std::int64_t width) const {
#ifdef HMOE_DETAIL_AVX2
    if (avx2_) return avx2_rows::dot(a, b, width);
#endif
    return finish_dot({}, a, b, 0, width);
  }

  /// `coming` is the next source, if it may not be in the cache.
  void copy(std::byte* to, const std::byte* from, std::int64_t bytes, [[maybe_unused]] bool past_cache,
            [[maybe_unused]] const std::byte* coming = nullptr) const {
#ifdef HMOE_DETAIL_AVX2
    if (avx2_ && past_cache)
      return avx2_rows::stream_copy(to, from, bytes, coming == nullptr ? from : coming);
#endif
    std::memcpy(to, from, bytes);
  }

  /// Copies past the cache are not ordered by a later release.
  static void finish_copies() {
#ifdef HMOE_DETAIL_AVX2
    _mm_sfence();
#endif
  }

 private:
  [[maybe_unused]] bool avx2_;
};

/// More than a core's share of a last-level cache: such rows would be evicted before anyone reads them.
inline constexpr std::int64_t least_streamed_bytes = std::int64_t{8} << 20;
/// In shorter rows the partial cache lines at the ends dominate.
inline constexpr std::int64_t least_streamed_row_bytes = 512;

inline bool worth_streaming(std::int64_t rows, std::int64_t row_bytes) {
  return row_bytes >= least_streamed_row_bytes && rows >= least_streamed_bytes / row_bytes;
}

inline std::span<const address> addresses_of(const item_addresses& where, std::int64_t item) {
  return {where.of(item), static_cast<std::size_t>(where.per_item)};
}

inline void scatter_rows(host_backend& backend, const scatter_job& job) {
  if (job.failure.fill_if(nullptr, 0, 1)) return;
  const row_math math(backend);
  const std::int64_t bytes = job.source.columns;
  const bool stream =
      worth_streaming(job.inbox_rows != 0 ? job.inbox_rows : job.where.items * job.where.per_item, bytes);
  parallel_runs(backend, job.where.live_items(), grain_for(bytes * job.where.per_item),
                [&](std::int64_t first, std::int64_t last) {
                  for (std::int64_t item = first; item < last; ++item) {
                    const std::byte* coming = job.source_of(std::min(item + 1, last - 1));
                    for (const address at : addresses_of(job.where, item)) {
                      if (at.has_row())
                        math.copy(job.places.row(at) + job.column_offset, job.source_of(item), bytes,
                                  stream && at.in_inbox(), std::exchange(coming, nullptr));
                      if (at.in_inbox()) *job.places.value(at) = at.weight;
                    }
                  }
                  row_math::finish_copies();
                });
}

template <class T>
void gather_item(const row_math& math, const gather_job& job, std::int64_t item, term* terms) {
  T* const output = reinterpret_cast<T*>(job.output_of(item));
  if (output == nullptr) return;
  const std::int64_t width = job.output.width;
  int count = 0;
  for (const address at : addresses_of(job.where, item)) {
    if (at.target == address::failed) {
      std::fill_n(output, width, T(failed_value()));
      return;
    }
    if (at.has_row()) terms[count++] = {job.places.row(at), job.weighted ? at.weight : 1.0F, !at.in_inbox()};
  }
  if (job.addend.data != nullptr) terms[count++] = {job.addend.row<std::byte>(item), 1.0F, false};
  if (count == 0)
    std::fill_n(output, width, T(0.0F));
  else if (job.wide_staging)
    math.sum<float16, true>(terms, count, width, output);
  else
    math.sum<T>(terms, count, width, output);
}

inline void gather_rows(host_backend& backend, const gather_job& job) {
  if (job.failure.fill_if(nullptr, 0, 1)) return;
  const row_math math(backend);
  parallel_runs(backend, job.where.live_items(), grain_for(job.output.row_bytes() * job.where.per_item),
                [&](std::int64_t first, std::int64_t last) {
                  // Only the sum of an expert's replicas can have more terms than a token has choices.
                  std::array<term, limits::top_k + 1> few;
                  std::vector<term> many(job.where.per_item > limits::top_k ? job.where.per_item + 1 : 0);
                  term* const terms = many.empty() ? few.data() : many.data();
                  with_element(job.output.type, [&]<class T>(T) {
                    for (std::int64_t item = first; item < last; ++item)
                      gather_item<T>(math, job, item, terms);
                  });
                });
}

template <class... Steps>
void gather_rows(host_backend& backend, const gather_job& job, const std::int32_t* /*finished_blocks*/,
                 const Steps&... afterwards) {
  if (job.where.items > 0) gather_rows(backend, job);
  run(backend, afterwards...);
}

inline void weigh_rows(host_backend& backend, const weigh_job& job) {
  const row_math math(backend);
  parallel_runs(backend, *job.live_rows, grain_for(job.rows.row_bytes()),
                [&](std::int64_t first, std::int64_t last) {
                  with_element(job.rows.type, [&]<class T>(T) {
                    for (std::int64_t i = first; i < last; ++i) {
                      T* const row = job.rows.row<T>(i);
                      if (job.dots != nullptr)
                        job.dots[i] = math.dot(row, job.others.row<T>(i), job.rows.width);
                      const term scaled{job.rows.row<std::byte>(i), job.weights[i], false};
                      math.sum<T>(&scaled, 1, job.rows.width, row);
                    }
                  });
                });
}

}  // namespace hmoe::detail
