// The module for tensors on the CPU.
#include "module.hpp"
#include "work_signal.hpp"

namespace hmoe_torch {

class host_device {
 public:
  using executor_type = hmoe::host_executor;

  host_device(nb::handle place, std::pmr::memory_resource* memory)
      : executor_({.threads = field<int>(place, "threads"), .memory = memory}) {}

  const executor_type& executor() const { return executor_; }
  static nb::dlpack::device dlpack() { return cpu; }
  static std::uintptr_t current_stream() { return 0; }

  template <class Work>
  static auto run_on(std::uintptr_t /*stream*/, const Work& work) {
    return work();
  }

 private:
  executor_type executor_;
};

}  // namespace hmoe_torch

NB_MODULE(_host, scope) {
  hmoe_torch::define_module<hmoe_torch::host_device>(scope);
  hmoe_torch::define_placements(scope);
  hmoe_torch::define_work_signal(scope);
}
