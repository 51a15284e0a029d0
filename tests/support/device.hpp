// Lets one test source run on both executors. HMOE_TEST_CUDA says which one this build is for.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include <hmoe/core/error.hpp>
#include <hmoe/core/view.hpp>
#include <hmoe/detail/core/deadline.hpp>
#include <hmoe/detail/core/memory.hpp>

#if HMOE_TEST_CUDA
#include <hmoe/cuda/executor.hpp>
#else
#include <hmoe/host/executor.hpp>
#endif

namespace hmoe::test {

/// The most ranks that a test starts.
inline constexpr int most_ranks = 8;

#if HMOE_TEST_CUDA
using executor = cuda_executor;
inline constexpr bool on_gpu = true;

inline int gpu_count() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
}

/// Then a rank that destroys an object waits, in cudaFreeHost, for the kernels that are waiting for it.
inline bool share_a_gpu(int ranks) { return gpu_count() < ranks; }

/// cudaFree waits for its whole GPU, where another rank's kernel may be waiting for the caller. So where
/// ranks share a GPU, memory is freed when the test ends.
class late_freeing_memory : public std::pmr::memory_resource {
 public:
  static late_freeing_memory& get() {
    static late_freeing_memory one;
    return one;
  }
  void free_all() {
    const std::lock_guard lock(mutex_);
    for (void* const block : std::exchange(blocks_, {})) cudaFree(block);
  }

 private:
  void* do_allocate(std::size_t bytes, std::size_t alignment) override {
    return detail::device_memory()->allocate(bytes, alignment);
  }
  void do_deallocate(void* block, std::size_t /*bytes*/, std::size_t /*alignment*/) override {
    const std::lock_guard lock(mutex_);
    blocks_.push_back(block);
  }
  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  std::mutex mutex_;
  std::vector<void*> blocks_;
};

/// Makes the rank's GPU current, and gives an executor on a stream of its own.
inline executor make_executor(int rank = 0) {
  detail::check_cuda(cudaSetDevice(rank % gpu_count()), "to choose a GPU");
  struct streams {
    std::vector<cudaStream_t> all;
    ~streams() {
      for (cudaStream_t stream : all) cudaStreamDestroy(stream);
    }
  };
  thread_local streams owned;
  cudaStream_t& stream = owned.all.emplace_back();
  detail::check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "to make a stream");
  return executor(stream, gpu_count() < most_ranks ? &late_freeing_memory::get() : detail::device_memory());
}
#else
using executor = host_executor;
inline constexpr bool on_gpu = false;

inline bool share_a_gpu(int /*ranks*/) { return false; }
inline executor make_executor(int /*rank*/ = 0) { return {}; }
#endif

/// The fixture of tests that need an executor. They skip when it is CUDA's and there is no GPU.
class on_device : public testing::Test {
 protected:
  void SetUp() override {
#if HMOE_TEST_CUDA
    if (gpu_count() == 0) GTEST_SKIP() << "no GPU";
#endif
  }
#if HMOE_TEST_CUDA
  void TearDown() override { late_freeing_memory::get().free_all(); }
#endif
};

/// Waits for the executor, and gives a copy of the view on the host.
template <class T>
auto download(const executor& exec, vector_view<T> view) {
  std::vector<std::remove_const_t<T>> values(view.size);
  backend_of(exec).copy(values.data(), view.data, view.size * std::int64_t{sizeof(T)});
  backend_of(exec).synchronize();
  return values;
}

/// As above, without the gaps between rows.
template <class T>
auto download(const executor& exec, matrix_view<T> view) {
  const std::int64_t span = view.rows == 0 ? 0 : (view.rows - 1) * view.stride + view.columns;
  const auto all = download(exec, vector_view<T>{view.data, span});
  std::vector<std::remove_const_t<T>> values;
  for (std::int64_t row = 0; row < view.rows; ++row) {
    values.insert(values.end(), all.begin() + row * view.stride,
                  all.begin() + row * view.stride + view.columns);
  }
  return values;
}

template <class T>
void upload(const executor& exec, T* to, const std::vector<T>& values) {
  backend_of(exec).copy(to, values.data(), static_cast<std::int64_t>(values.size() * sizeof(T)));
  backend_of(exec).synchronize();
}

/// An array in the executor's memory.
template <class T>
class array {
 public:
  array(const executor& exec, const std::vector<T>& values)
      : exec_(exec),
        size_(std::ssize(values)),
        block_(backend_of(exec).memory(), size_ * std::int64_t{sizeof(T)}, "a test") {
    upload(exec, data(), values);
  }
  array(const executor& exec, std::int64_t size) : array(exec, std::vector<T>(size)) {}

  T* data() const { return block_.data<T>(); }
  vector_view<T> view() const { return {data(), size_}; }
  matrix_view<T> matrix(std::int64_t columns) const { return {data(), size_ / columns, columns}; }
  std::vector<T> read() const { return download(exec_, view()); }

 private:
  executor exec_;
  std::int64_t size_;
  detail::memory_block block_;
};

}  // namespace hmoe::test
