// An array in an executor's memory.
#pragma once

#include <cstdint>
#include <exception>
#include <tuple>
#include <type_traits>
#include <vector>

#include "common/memory.hpp"

namespace hmoe::bench {

/// Waits for the executor, and gives a copy on the host.
template <class Executor, class T>
std::vector<std::remove_const_t<T>> download(const Executor& exec, vector_view<T> view) {
  std::vector<std::remove_const_t<T>> values(view.size);
  copy_bytes(exec, values.data(), view.data, view.size * std::int64_t{sizeof(T)});
  wait_for(exec);
  return values;
}

template <class Executor, class T>
void upload(const Executor& exec, T* to, const std::vector<T>& values) {
  copy_bytes(exec, to, values.data(), std::ssize(values) * std::int64_t{sizeof(T)});
  wait_for(exec);
}

template <class T>
class buffer {
 public:
  buffer() = default;
  /// Zeroed, which also touches its pages before any timing.
  template <class Executor>
  buffer(const Executor& exec, std::int64_t size, memory_kind kind = memory_kind::executor)
      : size_(size), block_(allocate(exec, size * std::int64_t{sizeof(T)}, kind)) {
    if (kind == memory_kind::executor)
      zero_bytes(exec, data(), size * std::int64_t{sizeof(T)});
    else
      zero_bytes(host_executor(), data(), size * std::int64_t{sizeof(T)});
  }
  template <class Executor>
  buffer(const Executor& exec, const std::vector<T>& values) : buffer(exec, std::ssize(values)) {
    upload(exec, data(), values);
  }
  buffer(buffer&&) noexcept = default;
  buffer& operator=(buffer&&) noexcept = default;
  /// A failure ends the tool, and until then a late message or a stuck stream may still be using the memory.
  ~buffer() {
    if (std::uncaught_exceptions() > 0) std::ignore = block_.release();
  }

  T* data() const { return static_cast<T*>(block_.get()); }
  vector_view<T> view() const { return {data(), size_}; }
  matrix_view<T> matrix(std::int64_t columns) const { return {data(), size_ / columns, columns}; }

 private:
  std::int64_t size_ = 0;
  allocation block_{nullptr, nullptr};
};

}  // namespace hmoe::bench
