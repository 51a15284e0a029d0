// The entry point of the GPU tests. Without a GPU, its status tells CTest that they were skipped.
#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <iostream>

int main(int argc, char** argv) {
  constexpr int skipped = 125;
  // Threads that share a GPU wait for each other in kernels: no load, and no other stream, may queue behind
  // those.
  setenv("CUDA_MODULE_LOADING", "EAGER", 0);
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
  testing::InitGoogleTest(&argc, argv);
  int gpus = 0;
  const cudaError_t status = cudaGetDeviceCount(&gpus);
  if (status != cudaSuccess || gpus == 0) {
    std::cout << "Skipped, for want of a GPU: " << cudaGetErrorString(status) << '\n';
    return skipped;
  }
  return RUN_ALL_TESTS();
}
