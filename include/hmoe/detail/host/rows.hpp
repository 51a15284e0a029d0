// The row primitives on the host.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include <hmoe/core/limits.hpp>
#include <hmoe/detail/core/rows.hpp>
#include <hmoe/detail/host/avx2.hpp>
#include <hmoe/detail/host/block_copy.hpp>
#include <hmoe/detail/host/row_math_avx512.hpp>
#include <hmoe/detail/host/steps.hpp>

namespace hmoe::detail {

/// Chooses between the portable and the vector code.
class row_math {
 public:
  explicit row_math(const host_backend& backend) : avx2_(backend.avx2()) {}

  template <class T, class Output>
  void sum(std::span<const term> terms, std::int64_t width, Output* output) const {
    std::int64_t first = 0;
#ifdef HMOE_DETAIL_AVX2
    if constexpr (std::is_same_v<T, bfloat16>) {
      if (avx2_ && cpu_has_avx512()) first = avx512_rows::sum_rows(terms, width, output);
    }
    if (avx2_) return avx2_rows::sum_rows<T>(terms, first, width, output);
#endif
    first = sum_blocks<portable_block<row_lanes>, T>(terms, first, width, output);
    sum_blocks<portable_block<1>, T>(terms, first, width, output);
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

inline void copy_items(host_backend& backend, const scatter_job& job) {
  if (job.failure.fill_if(nullptr, 0, 1)) return;
  const row_math math(backend);
  const bool to_inboxes = job.places.in_inboxes();
  const bool stream =
      to_inboxes &&
      worth_streaming(job.rows_written != 0 ? job.rows_written : job.where.items * job.where.per_item,
                      job.bytes);
  parallel_runs(backend, job.where.live_items(), grain_for(job.bytes * job.where.per_item),
                [&](std::int64_t first, std::int64_t last) {
                  for (std::int64_t item = first; item < last; ++item) {
                    const std::byte* const source = job.source.of(item);
                    const std::byte* coming = job.source.of(std::min(item + 1, last - 1));
                    for (const address at : addresses_of(job.where, item)) {
                      if (!at.has_row() || at.target == job.left_out) continue;
                      math.copy(job.places.row(at), source, job.bytes, stream,
                                std::exchange(coming, nullptr));
                      if (to_inboxes) *job.places.value(at) = at.weight;
                    }
                  }
                  if (stream) row_math::finish_copies();
                });
}

template <class Prepare = addresses_ready, class... Steps>
void scatter_rows(host_backend& backend, const scatter_job& job, const Prepare& prepare = {},
                  const Steps&... afterwards) {
  prepare_addresses(backend, job.where, prepare);
  copy_items(backend, job);
  run(backend, afterwards...);
}

/// Makes a partial sum of the terms from `first` on.
inline void nest(term* first, term* end) {
  if (first == end) return;
  ++first->opens;
  ++end[-1].closes;
}

/// Lists an item's terms from `end` on. Gives their end, or null if one has failed.
// NOLINTNEXTLINE(misc-no-recursion): as deep as a plan has hops
inline term* append_terms(const gather_job& job, std::int64_t item, term* end) {
  const std::span<const address> all = addresses_of(job.where, item);
  for (auto at = all.begin(); at != all.end(); ++at) {
    if (at->target == address::failed) return nullptr;
    if (!at->has_row() ||
        (job.by_target && std::ranges::count(all.begin(), at, at->target, &address::target) > 0))
      continue;
    term* const first = end;
    if (job.inner != nullptr && at->target == job.inner_first.target) {
      end = append_terms(*job.inner, job.inner->first_left_out + at->row - job.inner_first.row, end);
      if (end == nullptr) return nullptr;
      nest(first, end);
      continue;
    }
    for (auto same = at; same != (job.by_target ? all.end() : at + 1); ++same) {
      if (same->target != at->target) continue;
      *end++ =
          term::of(job.places.row(*same), job.weighted ? same->weight : 1.0F, same->target >= job.first_wide);
    }
    if (job.by_target) nest(first, end);
  }
  if (job.addend.data != nullptr) *end++ = term::of(job.addend.row<std::byte>(item), 1);
  return end;
}

template <class T, class Output>
void sum_item(const row_math& math, const gather_job& job, std::int64_t item, term* terms, Output* output) {
  const term* const end = append_terms(job, item, terms);
  if (end == nullptr || end == terms)
    std::fill_n(output, job.width, Output(end == nullptr ? failed_value() : 0.0F));
  else
    math.sum<T>(std::span<const term>(terms, end - terms), job.width, output);
}

inline void gather_item(const row_math& math, const gather_job& job, std::int64_t item, term* terms) {
  std::byte* const output = job.output.of(item);
  if (output == nullptr || (job.first_left_out <= item && item < job.end_left_out)) return;
  if (job.wide_output) return sum_item<float16>(math, job, item, terms, reinterpret_cast<float*>(output));
  with_element(job.type,
               [&]<class T>(T) { sum_item<T>(math, job, item, terms, reinterpret_cast<T*>(output)); });
}

inline void sum_items(host_backend& backend, const gather_job& job) {
  if (job.failure.fill_if(nullptr, 0, 1)) return;
  const row_math math(backend);
  parallel_runs(backend, job.where.live_items(),
                grain_for(job.width * size_of(job.type) * job.where.per_item),
                [&](std::int64_t first, std::int64_t last) {
                  // Only the sum of an expert's replicas can have more terms than a token has choices.
                  std::array<term, limits::top_k + 1> few;
                  std::vector<term> many(job.where.per_item > limits::top_k ? job.where.per_item + 1 : 0);
                  term* const terms = many.empty() ? few.data() : many.data();
                  for (std::int64_t item = first; item < last; ++item) gather_item(math, job, item, terms);
                });
}

template <class... Steps>
void gather_rows(host_backend& backend, const gather_job& job, const Steps&... afterwards) {
  sum_items(backend, job);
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
                      const term scaled = term::of(row, job.weights[i]);
                      math.sum<T>(std::span(&scaled, 1), job.rows.width, row);
                    }
                  });
                });
}

}  // namespace hmoe::detail
