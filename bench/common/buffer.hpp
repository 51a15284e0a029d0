// An array in an executor's memory.
#pragma once

#include <cstdint>
#include <type_traits>
#include <vector>

#include <hmoe/detail/core/memory.hpp>

namespace hmoe::bench {

/// Waits for the executor, and gives a copy on the host.
template <class Executor, class T>
std::vector<std::remove_const_t<T>> download(const Executor& exec, vector_view<T> view) {
  std::vector<std::remove_const_t<T>> values(view.size);
  backend_of(exec).copy(values.data(), view.data, view.size * std::int64_t{sizeof(T)});
  backend_of(exec).synchronize();
  return values;
}

template <class Executor, class T>
void upload(const Executor& exec, T* to, const std::vector<T>& values) {
  backend_of(exec).copy(to, values.data(), std::ssize(values) * std::int64_t{sizeof(T)});
  backend_of(exec).synchronize();
}

template <class T>
class buffer {
 public:
  buffer() = default;
  /// Zeroed, which also touches its pages before any timing.
  template <class Executor>
  buffer(const Executor& exec, std::int64_t size)
      : size_(size),
        block_(backend_of(exec).memory(), size * std::int64_t{sizeof(T)},
               "the tool's own arrays; try smaller sizes") {
    backend_of(exec).zero(data(), block_.bytes());
  }
  template <class Executor>
  buffer(const Executor& exec, const std::vector<T>& values) : buffer(exec, std::ssize(values)) {
    upload(exec, data(), values);
  }
  buffer(buffer&&) noexcept = default;
  buffer& operator=(buffer&&) noexcept = default;
  /// A failure ends the tool, and until then a late message or a stuck stream may still be using the memory.
  ~buffer() {
    if (std::uncaught_exceptions() > 0) block_.abandon();
  }

  T* data() const { return block_.data<T>(); }
  vector_view<T> view() const { return {data(), size_}; }
  matrix_view<T> matrix(std::int64_t columns) const { return {data(), size_ / columns, columns}; }

 private:
  std::int64_t size_ = 0;
  detail::memory_block block_;
};

}  // namespace hmoe::bench
