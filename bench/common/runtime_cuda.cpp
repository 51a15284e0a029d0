#include "common/gpu.hpp"

#include "common/memory.hpp"
#include "common/text.hpp"

namespace hmoe::bench {
namespace {

const char* remedy_for(cudaError_t status) {
  switch (status) {
    case cudaErrorNoDevice:
    case cudaErrorInvalidDevice:
      return " Check CUDA_VISIBLE_DEVICES and nvidia-smi, or use host_executor.";
    case cudaErrorInsufficientDriver:
    case cudaErrorStubLibrary:
    case cudaErrorUnsupportedPtxVersion:
      return " The NVIDIA driver is missing, or older than this CUDA runtime: install a newer one.";
    case cudaErrorDevicesUnavailable:
      return " The GPU is busy or in exclusive mode: give each rank its own, or see nvidia-smi -q -d "
             "COMPUTE.";
    case cudaErrorNoKernelImageForDevice:
      return " The GPU is older than this program was built for: add it to CMAKE_CUDA_ARCHITECTURES (75 or "
             "newer).";
    case cudaErrorIllegalAddress:
      return " Some earlier kernel used a bad pointer: run under compute-sanitizer.";
    default:
      return "";
  }
}

void check_allocation(cudaError_t status, std::int64_t bytes) {
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    throw no_room_for(bytes);
  }
  check_cuda(status, "to allocate memory");
}

}  // namespace

void check_cuda(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that a later check does not find this failure again
  throw error(errc::backend,
              text("CUDA failed ", doing, ": ", cudaGetErrorString(status), " (", cudaGetErrorName(status),
                   ").", remedy_for(status)),
              status);
}

allocation allocate(const cuda_executor& /*exec*/, std::int64_t bytes, memory_kind kind) {
  void* data = nullptr;
  if (bytes == 0) return {data, nullptr};
  if (kind == memory_kind::executor) {
    check_allocation(cudaMalloc(&data, bytes), bytes);
    return {data, [](void* block) { cudaFree(block); }};
  }
  check_allocation(cudaHostAlloc(&data, bytes, cudaHostAllocPortable | cudaHostAllocMapped), bytes);
  return {data, [](void* block) { cudaFreeHost(block); }};
}

void copy_bytes(const cuda_executor& exec, void* to, const void* from, std::int64_t bytes) {
  if (bytes > 0) check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, exec.stream()), "to copy");
}

void zero_bytes(const cuda_executor& exec, void* to, std::int64_t bytes) {
  if (bytes > 0) check_cuda(cudaMemsetAsync(to, 0, bytes, exec.stream()), "to clear memory");
}

bool is_idle(const cuda_executor& exec) {
  const cudaError_t status = cudaStreamQuery(exec.stream());
  if (status == cudaErrorNotReady) return false;
  check_cuda(status, "in work on the stream");
  return true;
}

void wait_for(const cuda_executor& exec) {
  check_cuda(cudaStreamSynchronize(exec.stream()), "in work on the stream");
}

cudaStream_t make_stream() {
  cudaStream_t stream = nullptr;
  check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "to make a stream");
  return stream;
}

std::function<void()> capture(const cuda_executor& exec, const std::function<void()>& work) {
  // Thread ranks capture at the same time, each on its own stream.
  check_cuda(cudaStreamBeginCapture(exec.stream(), cudaStreamCaptureModeThreadLocal), "to begin a capture");
  cudaGraph_t graph = nullptr;
  try {
    work();
  } catch (...) {
    if (cudaStreamEndCapture(exec.stream(), &graph) == cudaSuccess) cudaGraphDestroy(graph);
    throw;
  }
  check_cuda(cudaStreamEndCapture(exec.stream(), &graph), "to end a capture");
  cudaGraphExec_t runnable = nullptr;
  const cudaError_t status = cudaGraphInstantiate(&runnable, graph, 0);
  cudaGraphDestroy(graph);
  check_cuda(status, "to instantiate a graph");
  return [stream = exec.stream(),
          owner = std::shared_ptr<std::remove_pointer_t<cudaGraphExec_t>>(runnable, cudaGraphExecDestroy)] {
    check_cuda(cudaGraphLaunch(owner.get(), stream), "to launch a graph");
  };
}

}  // namespace hmoe::bench
