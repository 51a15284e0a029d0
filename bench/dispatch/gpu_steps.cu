#include "dispatch/gpu_steps.hpp"

#include <hmoe/core/element.hpp>

#include "common/integers.hpp"

namespace hmoe::bench {
namespace {

constexpr int warp_size = 32;
constexpr int block_threads = 256;
/// Several waves of the largest GPU. The kernels loop over whatever is left.
constexpr std::int64_t most_blocks = 8192;
/// Enough bytes in flight, at full occupancy, to cover the latency of HBM.
constexpr int loads_in_flight = 4;
/// What a warp copies in one go. Cutting runs into pieces spreads even a few runs over the whole GPU.
constexpr int piece_bytes = warp_size * loads_in_flight * sizeof(uint4);

__device__ std::int64_t thread_index() { return std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
__device__ std::int64_t thread_count() { return std::int64_t{gridDim.x} * blockDim.x; }

template <class T>
__global__ void keep_where_positive(const T* gate, T* values, std::int64_t count) {
  for (std::int64_t i = thread_index(); i < count; i += thread_count())
    values[i] = static_cast<float>(gate[i]) > 0 ? values[i] : T(0.0F);
}

template <class Word>
__device__ void copy_piece(std::byte* to, const std::byte* from, int bytes) {
  const int count = bytes / static_cast<int>(sizeof(Word));
  for (int first = static_cast<int>(threadIdx.x) % warp_size; first < count;
       first += warp_size * loads_in_flight) {
    Word words[loads_in_flight] = {};
#pragma unroll
    for (int i = 0; i < loads_in_flight; ++i) {
      if (first + i * warp_size < count)
        words[i] = reinterpret_cast<const Word*>(from)[first + i * warp_size];
    }
#pragma unroll
    for (int i = 0; i < loads_in_flight; ++i) {
      if (first + i * warp_size < count) reinterpret_cast<Word*>(to)[first + i * warp_size] = words[i];
    }
  }
}

/// A warp for each piece of each run, with the widest word that the addresses allow.
__global__ void copy_runs(const byte_run* runs, std::int64_t count, std::int64_t pieces) {
  for (std::int64_t index = thread_index() / warp_size; index < count * pieces;
       index += thread_count() / warp_size) {
    const byte_run run = runs[index / pieces];
    const std::int64_t start = index % pieces * piece_bytes;
    if (start >= run.bytes) continue;
    std::byte* const to = run.to + start;
    const std::byte* const from = run.from + start;
    const int bytes = run.bytes - start < piece_bytes ? static_cast<int>(run.bytes - start) : piece_bytes;
    const auto low_bits =
        reinterpret_cast<std::uintptr_t>(to) | reinterpret_cast<std::uintptr_t>(from) | bytes;
    if (low_bits % sizeof(uint4) == 0)
      copy_piece<uint4>(to, from, bytes);
    else if (low_bits % sizeof(std::uint32_t) == 0)
      copy_piece<std::uint32_t>(to, from, bytes);
    else
      copy_piece<std::uint16_t>(to, from, bytes);  // every row is a whole number of these
  }
}

template <class... Arguments>
cudaError_t launch(void (*kernel)(Arguments...), cudaStream_t stream, std::int64_t threads,
                   Arguments... arguments) {
  if (threads == 0) return cudaSuccess;
  const std::int64_t blocks = ceil_div(threads, block_threads);
  void* pointers[] = {&arguments...};
  return cudaLaunchKernel(kernel, dim3(static_cast<unsigned>(blocks < most_blocks ? blocks : most_blocks)),
                          dim3(block_threads), pointers, 0, stream);
}

}  // namespace

cudaError_t load_gpu_steps() {
  const void* const kernels[] = {reinterpret_cast<const void*>(&copy_runs),
                                 reinterpret_cast<const void*>(&keep_where_positive<float>),
                                 reinterpret_cast<const void*>(&keep_where_positive<float16>),
                                 reinterpret_cast<const void*>(&keep_where_positive<bfloat16>)};
  for (const void* kernel : kernels) {
    cudaFuncAttributes unused{};
    if (const cudaError_t status = cudaFuncGetAttributes(&unused, kernel); status != cudaSuccess)
      return status;
  }
  return cudaSuccess;
}

template <class T>
cudaError_t keep_where_positive_on_gpu(cudaStream_t stream, const T* gate, T* values, std::int64_t count) {
  return launch(&keep_where_positive<T>, stream, count, gate, values, count);
}

template cudaError_t keep_where_positive_on_gpu(cudaStream_t, const float*, float*, std::int64_t);
template cudaError_t keep_where_positive_on_gpu(cudaStream_t, const float16*, float16*, std::int64_t);
template cudaError_t keep_where_positive_on_gpu(cudaStream_t, const bfloat16*, bfloat16*, std::int64_t);

cudaError_t copy_runs_on_gpu(cudaStream_t stream, const byte_run* runs, std::int64_t count,
                             std::int64_t longest) {
  const std::int64_t pieces = ceil_div(longest, piece_bytes);
  return launch(&copy_runs, stream, count * pieces * warp_size, runs, count, pieces);
}

}  // namespace hmoe::bench
