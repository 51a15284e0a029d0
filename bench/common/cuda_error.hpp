// CUDA's failures as exceptions.
#pragma once

#include <cuda_runtime_api.h>

namespace hmoe::bench {

/// Throws unless `status` is success. `doing` completes "CUDA failed ...".
void check_cuda(cudaError_t status, const char* doing);

}  // namespace hmoe::bench
