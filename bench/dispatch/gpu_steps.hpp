// The tool's own kernels. Each call enqueues one on the stream, and gives the launch's status.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "dispatch/byte_run.hpp"

namespace hmoe::bench {

/// CUDA loads a kernel on first use, and that load can wait for a kernel that is waiting for a peer.
cudaError_t load_gpu_steps();

/// Zeroes `values` where `gate` is not positive. `T` is float, float16 or bfloat16.
template <class T>
cudaError_t keep_where_positive_on_gpu(cudaStream_t stream, const T* gate, T* values, std::int64_t count);

/// The GPU reads `runs` when the kernel starts. None has more than `longest` bytes.
cudaError_t copy_runs_on_gpu(cudaStream_t stream, const byte_run* runs, std::int64_t count,
                             std::int64_t longest);

}  // namespace hmoe::bench
