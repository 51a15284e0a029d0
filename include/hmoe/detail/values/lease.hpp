// An inbox's buffer, and a counted hold on it.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include <hmoe/detail/values/plan_summary.hpp>

namespace hmoe::detail {

struct inbox_buffer {
  std::int64_t offset = 0;  // in the window
  std::int64_t room = 0;    // in rows
  float* weights = nullptr;
  float* gradients = nullptr;
  std::byte* rows = nullptr;
  std::atomic<int> holders = 0;
  /// Rises each time that it is handed out.
  std::atomic<std::uint64_t> use = 0;
  /// Whose inbox it is while held; null if a call has only borrowed it.
  mutable std::atomic<const plan_summary*> plan = nullptr;
};

/// Keeps a buffer from being handed out again, and its memory alive: an inbox may outlive its dispatcher.
class lease {
 public:
  lease() = default;
  explicit lease(std::shared_ptr<inbox_buffer> buffer) : buffer_(std::move(buffer)) {
    if (buffer_) ++buffer_->holders;
  }
  lease(const lease& other) : lease(other.buffer_) {}
  lease(lease&& other) noexcept = default;
  lease& operator=(lease other) noexcept {
    buffer_.swap(other.buffer_);
    return *this;
  }
  ~lease() {
    if (buffer_) --buffer_->holders;
  }

  explicit operator bool() const { return buffer_ != nullptr; }
  const inbox_buffer* get() const { return buffer_.get(); }
  const inbox_buffer* operator->() const { return get(); }

 private:
  std::shared_ptr<inbox_buffer> buffer_;
};

}  // namespace hmoe::detail
