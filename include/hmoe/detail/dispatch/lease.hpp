// An inbox's buffer, and a counted hold on it.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include <hmoe/detail/dispatch/address_ranges.hpp>
#include <hmoe/detail/values/require.hpp>

namespace hmoe::detail {

struct plan_storage;

struct inbox_buffer {
  std::int64_t offset = 0;  // in the window
  float* weights = nullptr;
  float* gradients = nullptr;
  std::byte* rows = nullptr;
  std::atomic<int> holders = 0;
  /// Whose inbox it is while held; null if a call has only borrowed it.
  std::atomic<const plan_storage*> plan = nullptr;
};

/// Every buffer in the process.
using inbox_ranges = address_ranges<std::weak_ptr<inbox_buffer>>;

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

/// The inbox, of any dispatcher, in which a view starts, if any. Refuses one that was let go.
inline lease live_inbox_at(const char* name, const void* data, bool empty) {
  if (data == nullptr) return {};
  const auto listed = inbox_ranges::find(data);
  std::shared_ptr<inbox_buffer> buffer = listed ? listed->lock() : nullptr;
  // An empty view may point just past other memory. An empty inbox counts, so that all ranks refuse alike.
  if (!buffer || (empty && data != buffer->rows)) return {};
  require(buffer->holders > 0 && buffer->plan != nullptr, name,
          " is stale: it lies in an inbox that was let go. Keep the inbox alive while its rows are in use.");
  return lease(std::move(buffer));
}

}  // namespace hmoe::detail
