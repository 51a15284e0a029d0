#include <cublas_v2.h>

#include "common/gpu.hpp"
#include "dispatch/gpu_steps.hpp"
#include "dispatch/timed_algorithm.hpp"

namespace hmoe::bench {
namespace {

void check_cublas(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS)
    throw error(errc::backend, text("cuBLAS failed: ", cublasGetStatusString(status), "."), status);
}

class gpu_device : public gpu_stream {
 public:
  using executor = cuda_executor;
  template <class T>
  using number = T;

  explicit gpu_device(bool multiplies) {
    check_cuda(load_gpu_steps(), "to load a kernel");
    if (!multiplies) return;
    check_cublas(cublasCreate(&blas_));
    check_cublas(cublasSetStream(blas_, stream.get()));
  }
  ~gpu_device() {
    // After a failure the stream may be stuck, and this would wait for it.
    if (blas_ != nullptr && std::uncaught_exceptions() == 0) cublasDestroy(blas_);
  }

  /// The products run in the rows' own type, so this only copies.
  template <class T>
  void convert(const T* from, T* to, std::int64_t count) const {
    copy_bytes(exec, to, from, count * std::int64_t{sizeof(T)});
  }
  template <class T>
  void keep_where_positive(const T* gate, T* values, std::int64_t count) const {
    check_cuda(keep_where_positive_on_gpu(exec.stream(), gate, values, count), "to launch a kernel");
  }
  void copy_runs(const byte_run* runs, std::int64_t count, std::int64_t longest) const {
    check_cuda(copy_runs_on_gpu(exec.stream(), runs, count, longest), "to launch a kernel");
  }

  /// cuBLAS is column-major, so it is given the transposed product.
  template <class T>
  void multiply(const matrix_product<T>& p) const {
    constexpr cudaDataType type =
        std::is_same_v<T, float> ? CUDA_R_32F : (std::is_same_v<T, float16> ? CUDA_R_16F : CUDA_R_16BF);
    const float one = 1;
    const float kept = p.accumulate ? 1 : 0;
    check_cublas(cublasGemmEx(blas_, p.transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N,
                              p.transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N, p.columns, p.rows, p.inner, &one,
                              p.b, type, p.b_stride(), p.a, type, p.a_stride(), &kept, p.c, type, p.columns,
                              CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
  }
  std::function<void()> capture(const std::function<void()>& work) const {
    return bench::capture(exec, work);
  }

 private:
  cublasHandle_t blas_ = nullptr;
};

}  // namespace

layer_findings compare_on_gpu(rank_context& context, const layer_settings& settings) {
  return compare(gpu_device(settings.expert_width > 0), context, settings);
}

}  // namespace hmoe::bench
