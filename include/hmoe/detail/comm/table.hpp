// A small table in the executor's memory.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include <hmoe/detail/core/memory.hpp>

namespace hmoe::detail {

/// A copy of a host table in the executor's memory. The copy is only sure to be complete after a
/// `wait_for_stream`.
template <class T>
class table {
 public:
  table() = default;
  template <class Context>
  table(Context& owner, const std::vector<T>& values)
      : host_(owner.host_memory(), std::ssize(values) * std::int64_t{sizeof(T)}, "a table") {
    std::ranges::copy(values, host_.data<T>());
    if constexpr (!Context::backend_type::host_can_read) {
      device_ = memory_block(owner.memory(), host_.bytes(), "a table");
      owner.backend().copy(device_.data(), host_.data(), host_.bytes());
    }
  }
  T* data() const { return device_.bytes() > 0 ? device_.data<T>() : host_.data<T>(); }

 private:
  memory_block host_;
  memory_block device_;
};

}  // namespace hmoe::detail
