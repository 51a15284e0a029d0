/// @file
/// An executor says where work runs: `host_executor` or `cuda_executor`.
#pragma once

#include <concepts>
#include <memory>
#include <utility>

namespace hmoe {
namespace detail {

/// An executor is a shared handle to a backend, which holds the stream and the scratch space. Primitives are
/// free functions overloaded on the backend, so each lives in its own header.
template <class Backend>
class executor_handle {
 public:
  using backend_type = Backend;

  /// @private
  friend Backend& backend_of(const executor_handle& handle) { return *handle.backend_; }
  /// @private
  friend std::shared_ptr<Backend> share_backend(const executor_handle& handle) { return handle.backend_; }

 protected:
  explicit executor_handle(std::shared_ptr<Backend> backend) : backend_(std::move(backend)) {}

 private:
  std::shared_ptr<Backend> backend_;
};

}  // namespace detail

/// Copies of an executor share its stream. Any number of threads may use an executor and its copies at once:
/// each has its own scratch space.
template <class E>
concept executor = std::derived_from<E, detail::executor_handle<typename E::backend_type>>;

}  // namespace hmoe
