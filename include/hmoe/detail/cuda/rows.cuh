// Launches the row primitives, with the widest moves that the addresses allow.
#pragma once

#include <cstdint>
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

template <class Word, is_cuda Backend>
void scatter_words(Backend& backend, const scatter_job& job) {
  const std::int64_t pieces =
      ceil_div(job.source.columns / std::int64_t{sizeof(Word)}, kernels::lane_words<Word>::warp_words);
  backend.template launch<&kernels::scatter_rows<Word>>(shape_for_warps(backend, job.where.items * pieces),
                                                        job, pieces);
}

template <is_cuda Backend>
void scatter_rows(Backend& backend, const scatter_job& job) {
  const std::uintptr_t addresses =
      job.places.alignment_bits() | alignment_bits(job.source) | job.column_offset;
  if (addresses % sizeof(uint4) == 0)
    scatter_words<uint4>(backend, job);
  else if (addresses % sizeof(std::uint32_t) == 0)
    scatter_words<std::uint32_t>(backend, job);
  else if (addresses % sizeof(std::uint16_t) == 0)
    scatter_words<std::uint16_t>(backend, job);
  else
    scatter_words<std::uint8_t>(backend, job);
}

template <is_cuda Backend>
void scatter_rows(Backend& backend, const quantize_job& job) {
  const bool aligned = alignment_bits(job.source.bytes()) % kernels::widest_load == 0;
  with_format(job.format, [&]<class Format>(Format) {
    const std::int64_t spans = ceil_div(job.source.width, kernels::quantized_span<Format>);
    backend.template launch<&kernels::quantize_rows<Format>>(
        shape_for_warps(backend, job.where.items * spans), job, spans, aligned);
  });
}

template <is_cuda Backend>
void decode_rows(Backend& backend, const decode_job& job) {
  with_format(job.source.format, [&]<class Format>(Format) {
    run(backend, each(job.output.rows * job.output.width, kernels::decode_value<Format>{job}));
  });
}

/// Calls `launch(std::type_identity<Sum>{}, pieces)` with the lane's sum that suits the job.
template <class Launch>
void with_sum(const gather_job& job, const Launch& launch) {
  const std::uintptr_t addresses =
      job.places.alignment_bits() | alignment_bits(job.output.bytes()) | alignment_bits(job.addend.bytes());
  if (job.wide_staging) {
    const std::int64_t pieces = ceil_div(job.output.width, kernels::wide_piece_columns);
    // Float32 output may be whole packs where the float16 terms are not.
    if (addresses % kernels::widest_load == 0 && job.output.width % kernels::wide_lane_columns == 0)
      launch(std::type_identity<kernels::wide_lane_sum<true>>{}, pieces);
    else
      launch(std::type_identity<kernels::wide_lane_sum<false>>{}, pieces);
    return;
  }
  const std::int64_t pieces = ceil_div(job.output.row_bytes(), kernels::gathered_piece_bytes);
  with_pack(job.output.type, addresses, [&]<class T, bool Aligned>(T, std::bool_constant<Aligned>) {
    launch(std::type_identity<kernels::lane_sum<T, Aligned>>{}, pieces);
  });
}

template <is_cuda Backend>
void gather_rows(Backend& backend, const gather_job& job) {
  with_sum(job, [&]<class Sum>(std::type_identity<Sum>, std::int64_t pieces) {
    backend.template launch<&kernels::gather_rows<Sum>>(shape_for_warps(backend, job.where.items * pieces),
                                                        job, pieces);
  });
}

template <is_cuda Backend, class... Steps>
void gather_rows(Backend& backend, const gather_job& job, std::int32_t* finished_blocks,
                 const Steps&... afterwards) {
  with_sum(job, [&]<class Sum>(std::type_identity<Sum>, std::int64_t pieces) {
    backend.template launch<&kernels::gather_rows_then<Sum, Steps...>>(
        shape_for_warps(backend, larger<std::int64_t>(job.where.items * pieces, 1)), job, pieces,
        finished_blocks, afterwards...);
  });
}

template <is_cuda Backend>
void weigh_rows(Backend& backend, const weigh_job& job) {
  with_pack(job.rows.type, alignment_bits(job.rows.bytes()) | alignment_bits(job.others.bytes()),
            [&]<class T, bool Aligned>(T, std::bool_constant<Aligned>) {
              backend.template launch<&kernels::weigh_rows<T, Aligned>>(
                  shape_for_warps(backend, job.rows.rows), job);
            });
}

}  // namespace hmoe::detail
