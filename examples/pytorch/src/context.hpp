// What every bound object has: an executor on PyTorch's memory and stream, and perhaps a process group.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>

#include "memory.hpp"
#include "network.hpp"
#include "process_group.hpp"

namespace hmoe_torch {

/// `Device` is `host_device` or `cuda_device`. `place` is a `Place` of ops/place.py.
template <class Device>
class context {
 public:
  using executor_type = typename Device::executor_type;

  explicit context(nb::handle place)
      : memory_(std::make_shared<torch_memory>(place.attr("allocate"))), device_(place, memory_.get()) {}

  const executor_type& executor() const { return device_.executor(); }
  nb::dlpack::device device() const { return device_.dlpack(); }
  /// For plans and inboxes, which may outlive this object.
  const std::shared_ptr<torch_memory>& memory() const { return memory_; }

  /// Runs `work` on PyTorch's current stream, one caller at a time. The GIL is released, since a batch of
  /// messages ends on another Python thread.
  template <class Work>
  auto run(const Work& work) {
    const std::uintptr_t stream = device_.current_stream();
    const nb::gil_scoped_release others_may_run;
    const std::lock_guard alone(mutex_);
    return device_.run_on(stream, work);
  }

  /// Returns `make(transport)` for the process group behind `peers`, or for their UCX if they have it.
  template <class Make>
  auto connect(nb::handle peers, const Make& make) {
    nccl_group& group = group_.emplace(nccl_group{{nb::borrow(peers), device()}});
    if (auto* const ucx = nb::cast<network*>(peers.attr("ucx"))) return run([&] { return make(*ucx); });
    const bool has_nccl = nb::cast<bool>(peers.attr("has_nccl"));
    return run([&] { return has_nccl ? make(group) : make(static_cast<gloo_group&>(group)); });
  }

 private:
  std::shared_ptr<torch_memory> memory_;
  Device device_;
  std::optional<nccl_group> group_;  // it keeps `peers` alive, and so their UCX
  std::mutex mutex_;
};

}  // namespace hmoe_torch
