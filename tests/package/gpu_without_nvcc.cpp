// With hmoe::compiled_cuda, a plain C++ source uses the GPU. Without a GPU, it shows only that this links.
#include <hmoe/cuda/executor.hpp>
#include <hmoe/hmoe.hpp>

int main() {
  constexpr int skipped = 125;
  int gpus = 0;
  if (cudaGetDeviceCount(&gpus) != cudaSuccess || gpus == 0) return skipped;
  const hmoe::cuda_executor gpu{cudaStreamPerThread};
  auto moe = hmoe::make_dispatcher<float>(gpu, {.experts = 4, .top_k = 2, .hidden = 8, .max_tokens = 1});
  moe.synchronize();
  return moe.local_experts().size() == 4 ? 0 : 1;
}
