// The one list of what its owner has let go, but a message, a stream or a peer may still touch.
#pragma once

#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include <hmoe/detail/core/process.hpp>

namespace hmoe::detail {

struct deferred_release {
  static constexpr int any_device = -1;

  std::shared_ptr<const void> held;
  /// Whether nothing can touch it any more. It must not block. Without it, the entry stays for good.
  std::function<bool()> ready{};
  /// Freeing waits for this GPU, where a kernel may be waiting for any thread but the GPU's own.
  int device = any_device;
  /// For memory from a user's resource, which is only known to be alive while this backend is in use.
  std::optional<std::weak_ptr<void>> resource_owner{};
};

class deferred_releases {
 public:
  static void add(deferred_release entry) {
    auto& all = process_wide<deferred_releases>();
    const std::lock_guard lock(all.mutex_);
    all.entries_.push_back(std::move(entry));
  }

  /// Releases what is ready, for a caller that works on `device` and is using `backend`.
  static void sweep(int device, const std::shared_ptr<void>& backend = nullptr) {
    const auto is_callers = [&](const std::weak_ptr<void>& resource_owner) {
      return backend && !resource_owner.owner_before(backend) && !backend.owner_before(resource_owner);
    };
    const auto due = [&](const deferred_release& entry) {
      return entry.ready && (entry.device == device || entry.device == deferred_release::any_device) &&
             (!entry.resource_owner || is_callers(*entry.resource_owner)) && entry.ready();
    };
    auto& all = process_wide<deferred_releases>();
    std::list<deferred_release> released;  // after the lock, since releasing may wait, or add an entry
    const std::lock_guard lock(all.mutex_);
    for (auto next = all.entries_.begin(); next != all.entries_.end();) {
      const auto entry = next++;
      if (due(*entry)) released.splice(released.end(), all.entries_, entry);
    }
  }

 private:
  std::mutex mutex_;
  std::list<deferred_release> entries_;
};

}  // namespace hmoe::detail
