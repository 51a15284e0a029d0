// A stream to work on, and graphs captured from it.
#pragma once

#include <functional>
#include <memory>
#include <type_traits>

#include <hmoe/cuda.cuh>

#include "common/cuda_error.hpp"

namespace hmoe::bench {

/// A stream on the current GPU that does not wait for the default stream.
cudaStream_t make_stream();

/// Captures `work()` once, and gives a function that enqueues it again.
std::function<void()> capture(const cuda_executor& exec, const std::function<void()>& work);

struct gpu_stream {
  std::shared_ptr<std::remove_pointer_t<cudaStream_t>> stream{make_stream(), cudaStreamDestroy};
  cuda_executor exec{stream.get()};
};

}  // namespace hmoe::bench
