/// @file
/// The executor for CPUs.
#pragma once

#include <memory>
#include <memory_resource>

#include <hmoe/core/executor.hpp>
#include <hmoe/detail/host/backend.hpp>

namespace hmoe {

/// The options of a `host_executor`.
struct host_options {
  /// Threads that this rank's work may use. More than 1 needs OpenMP. Results do not depend on it.
  int threads = 1;
  /// Whether to use AVX2 and AVX-512 where the CPU has them. Results do not depend on it.
  bool vectorize = true;
  /// Where workspaces, plans and scratch space come from. It must outlive everything made with the executor,
  /// and every thread that uses the executor calls it.
  std::pmr::memory_resource* memory = std::pmr::new_delete_resource();
};

/// Runs work on the calling thread, in host memory. A call's work is done when it returns. Threads may share
/// one.
class host_executor : public detail::executor_handle<detail::host_backend> {
 public:
  /// With the default options.
  host_executor() : host_executor(host_options{}) {}

  /// Throws `errc::invalid_argument` for a bad option, and for more than one thread in a program without
  /// OpenMP.

  explicit host_executor(const host_options& options)
      : executor_handle(
            std::make_shared<detail::host_backend>(options.threads, options.vectorize, options.memory)) {
    detail::require(options.threads >= 1, "threads is ", options.threads, "; it must be at least 1.");
    detail::require(options.memory != nullptr, "memory is a null pointer.");
#ifndef _OPENMP
    detail::require(options.threads == 1, "threads is ", options.threads,
                    ", but this program was built without OpenMP; add -fopenmp, or link OpenMP::OpenMP_CXX.");
#endif
  }
};

}  // namespace hmoe
