// The base of every executor.
#pragma once

#include <memory>
#include <utility>

namespace hmoe::detail {

/// An executor is a shared handle to a backend, which holds the stream and the scratch space. backend.hpp
/// lists what a backend provides.
template <class Backend>
class executor_handle {
 public:
  using backend_type = Backend;

  friend Backend& backend_of(const executor_handle& handle) { return *handle.backend_; }
  friend std::shared_ptr<Backend> share_backend(const executor_handle& handle) { return handle.backend_; }

 protected:
  explicit executor_handle(std::shared_ptr<Backend> backend) : backend_(std::move(backend)) {}

 private:
  std::shared_ptr<Backend> backend_;
};

}  // namespace hmoe::detail
