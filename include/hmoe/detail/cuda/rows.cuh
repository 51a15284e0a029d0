// Launches the row primitives, with the widest moves that the addresses allow.
#pragma once

#include <algorithm>
#include <cstdint>
#include <tuple>
#include <type_traits>

#include <hmoe/detail/cuda/block_copy.cuh>
#include <hmoe/detail/cuda/steps.cuh>
#include <hmoe/detail/kernels/gather.cuh>
#include <hmoe/detail/kernels/lane_sum.cuh>
#include <hmoe/detail/kernels/quantize.cuh>
#include <hmoe/detail/kernels/scatter.cuh>
#include <hmoe/detail/kernels/weigh.cuh>
#include <hmoe/detail/kernels/wide_lane_sum.cuh>

namespace hmoe::detail {

template <class Byte>
std::uintptr_t alignment_bits(matrix_view<Byte> rows) {
  return reinterpret_cast<std::uintptr_t>(rows.data) |
         static_cast<std::uintptr_t>(rows.stride | rows.columns);
}

/// Calls `visitor(T{}, std::bool_constant<aligned>{})`.
template <class Visitor>
void with_pack(element_type type, std::uintptr_t addresses, const Visitor& visitor) {
  with_element(type, [&](auto value) {
    if (addresses % kernels::widest_load == 0)
      visitor(value, std::true_type{});
    else
      visitor(value, std::false_type{});
  });
}

// The backend is a template parameter so that only programs that dispatch compile these kernels.
template <class Backend>
concept is_cuda = std::is_same_v<Backend, cuda_backend>;

/// A job has a block even with no items, for its steps or its NaN. One whose blocks count themselves off, or
/// whose items may be far fewer than their bound, is one wave.
template <class Job>
launch_shape shape_for_job(const cuda_backend& backend, const Job& job, std::int64_t warps_per_item,
                           bool has_steps) {
  const std::int64_t least = has_steps || job.failure.rows.rows > 0 ? 1 : 0;
  const std::int64_t warps = larger(job.where.items * warps_per_item, least);
  return has_steps || job.where.live != nullptr ? shape_for_wave(backend, warps)
                                                : shape_for_warps(backend, warps);
}

/// Its blocks count themselves off only if the steps have anything to do.
template <class Job, class... Steps>
Job ready_to_launch(Job job, const item_rows& other_side, const Steps&... afterwards) {
  if (((threads_for(afterwards) == 0) && ...)) job.signals = nullptr;
  job.tables.add(job.where.halted);
  job.tables.add(job.failure.flag);
  job.tables.add(job.places.windows);
  job.tables.add(other_side.places.windows);
  return job;
}

/// `opening` is a chain of steps that keep `opening_threads` busy.
template <class Word, is_cuda Backend, class Opening, class Prepare, class... Steps>
void scatter_words(Backend& backend, const scatter_job& asked, const Opening& opening,
                   std::int64_t opening_threads, const Prepare& prepare, const Steps&... afterwards) {
  const scatter_job job = ready_to_launch(asked, asked.source, afterwards...);
  const divisor pieces = larger<std::int64_t>(
      ceil_div(job.bytes / std::int64_t{sizeof(Word)}, kernels::lane_words<Word>::warp_words), 1);
  // Blocks that take whole items spread them over more multiprocessors.
  const int threads =
      opening_threads > kernels::wave_threads ? kernels::most_block_threads : kernels::wave_threads;
  const launch_shape shape =
      std::is_same_v<Prepare, addresses_ready>
          ? shape_for_job(backend, job, pieces, job.signals != nullptr)
          : shape_for_wave(backend,
                           larger<std::int64_t>(job.where.items, 1) *
                               larger<std::int32_t>(pieces, threads / kernels::warp_size),
                           threads);
  backend.template launch<&kernels::scatter_rows<Word, Opening, Prepare, kernels::step_chain<Steps...>>>(
      shape, job, pieces, divisor(shape.blocks), opening, opening_threads > 0, prepare,
      chain_of(~0U, afterwards...));
}

template <is_cuda Backend, class Prepare, class... Steps>
void scatter_wide_words(Backend& backend, const scatter_job& job, const Prepare& prepare,
                        const Steps&... afterwards) {
  scatter_words<uint4>(backend, job, chain_of(0), 0, prepare, afterwards...);
}

/// Steps that are short enough for one block need no launch of their own.
template <is_cuda Backend, class Prepare, class... First, class... Steps>
void scatter_wide_words(Backend& backend, const scatter_job& job,
                        const after_steps<Prepare, std::tuple<First...>>& prepare,
                        const Steps&... afterwards) {
  const auto launch = [&](const First&... first) {
    const bool joins = prepare.steps && ((first.size <= largest_in_block<First>) && ...) &&
                       ((threads_for(afterwards) > 0) || ...);
    if (prepare.steps && !joins) run(backend, first...);
    scatter_words<uint4>(backend, job, chain_of(~0U, first...), joins ? std::max({threads_for(first)...}) : 0,
                         static_cast<const Prepare&>(prepare), afterwards...);
  };
  std::apply(launch, prepare.steps.value_or(std::tuple<First...>{}));
}

/// Only rows of whole 16-byte words share a launch with the rest, so that there are few kernels to compile.
template <is_cuda Backend, class Prepare = addresses_ready, class... Steps>
void scatter_rows(Backend& backend, const scatter_job& job, const Prepare& prepare = {},
                  const Steps&... afterwards) {
  const std::uintptr_t addresses = job.places.alignment_bits() | job.source.places.alignment_bits() |
                                   static_cast<std::uintptr_t>(job.bytes);
  if (addresses % sizeof(uint4) == 0) return scatter_wide_words(backend, job, prepare, afterwards...);
  prepare_addresses(backend, job.where, prepare);
  if (addresses % sizeof(std::uint32_t) == 0)
    scatter_words<std::uint32_t>(backend, job, chain_of(0), 0, addresses_ready{});
  else if (addresses % sizeof(std::uint16_t) == 0)
    scatter_words<std::uint16_t>(backend, job, chain_of(0), 0, addresses_ready{});
  else
    scatter_words<std::uint8_t>(backend, job, chain_of(0), 0, addresses_ready{});
  if constexpr (sizeof...(Steps) > 0) run(backend, afterwards...);
}

template <is_cuda Backend>
void quantize_rows(Backend& backend, const quantize_job& job) {
  const bool aligned = alignment_bits(job.source.bytes()) % kernels::widest_load == 0;
  with_format(job.format, [&]<class Format>(Format) {
    const divisor spans = ceil_div(job.source.width, kernels::quantized_span<Format>);
    backend.template launch<&kernels::quantize_rows<Format>>(shape_for_job(backend, job, spans, false), job,
                                                             spans, aligned);
  });
}

template <is_cuda Backend>
void decode_rows(Backend& backend, const decode_job& job) {
  const std::int64_t runs = ceil_div(job.output.width, kernels::values_per_lane);
  const bool aligned =
      (alignment_bits(job.source.codes) | alignment_bits(job.output.bytes())) % kernels::widest_load == 0;
  with_format(job.source.format, [&]<class Format>(Format) {
    run(backend, each(job.output.rows * runs, kernels::decode_values<Format>{job, runs, aligned}));
  });
}

template <class Sum, is_cuda Backend, class... Steps>
void gather_pieces(Backend& backend, const gather_job& job, std::int64_t pieces, const Steps&... afterwards) {
  if constexpr (!Sum::is_aligned && sizeof...(Steps) > 0) {
    gather_pieces<Sum>(backend, job, pieces);
    run(backend, afterwards...);
  } else {
    const gather_job whole = ready_to_launch(job, job.output, afterwards...);
    const launch_shape shape = shape_for_job(backend, job, pieces, whole.signals != nullptr);
    backend.template launch<&kernels::gather_rows<Sum, kernels::step_chain<Steps...>>>(
        shape, whole, divisor(pieces), divisor(shape.blocks), chain_of(~0U, afterwards...));
  }
}

template <is_cuda Backend, class... Steps>
void gather_rows(Backend& backend, const gather_job& job, const Steps&... afterwards) {
  const std::int64_t row_bytes = job.width * size_of(job.type);
  const std::uintptr_t addresses = job.places.alignment_bits() | job.output.places.alignment_bits() |
                                   alignment_bits(job.addend.bytes()) |
                                   static_cast<std::uintptr_t>(row_bytes);
  with_pack(job.type, addresses, [&]<class T, bool Aligned>(T, std::bool_constant<Aligned>) {
    if (job.mixed()) {
      gather_pieces<kernels::wide_lane_sum<Aligned>>(
          backend, job, ceil_div(job.width, kernels::wide_piece_columns), afterwards...);
    } else {
      gather_pieces<kernels::lane_sum<T, Aligned>>(
          backend, job, ceil_div(row_bytes, kernels::gathered_piece_bytes), afterwards...);
    }
  });
}

template <is_cuda Backend>
void weigh_rows(Backend& backend, const weigh_job& job) {
  const std::int64_t warps = ceil_div(job.rows.row_bytes(), kernels::piece_bytes);
  const launch_shape shape{
      .blocks = backend.blocks_for(job.rows.rows, 1),
      .threads = static_cast<int>(smaller<std::int64_t>(warps * kernels::warp_size, kernels::row_threads))};
  with_pack(job.rows.type, alignment_bits(job.rows.bytes()) | alignment_bits(job.others.bytes()),
            [&]<class T, bool Aligned>(T, std::bool_constant<Aligned>) {
              backend.template launch<&kernels::weigh_rows<T, Aligned>>(shape, job);
            });
}

}  // namespace hmoe::detail
