// Memory whose release is deferred while a failure leaves work in flight that may still touch it.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <functional>
#include <memory>
#include <memory_resource>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include <hmoe/detail/core/deadline.hpp>
#include <hmoe/detail/core/deferred_release.hpp>
#include <hmoe/detail/core/memory.hpp>

namespace hmoe::detail {

/// What a failure has left in flight. All of an object's memory shares it, and may outlive the object.
class in_flight_work {
 public:
  std::atomic<bool> poisoned = false;
  /// The transport could not promise that no message will land.
  std::atomic<bool> late_messages = false;
  /// The memory of those messages, set beforehand. Left empty, they may reach any.
  std::vector<std::span<const std::byte>> unfinished;

  /// `drained` says whether the object's work on this GPU has ended.
  void watch_gpu(int device, std::function<bool()> drained) {
    device_ = device;
    drained_ = std::move(drained);
  }

  bool message_can_reach(std::span<const std::byte> memory) const {
    const auto overlaps = [&](std::span<const std::byte> message) {
      return std::less{}(message.data(), memory.data() + memory.size()) &&
             std::less{}(memory.data(), message.data() + message.size());
    };
    return late_messages && (unfinished.empty() || std::ranges::any_of(unfinished, overlaps));
  }

  /// Nothing if `memory` can be freed now. Otherwise its entry for the list, still without `held`.
  std::optional<deferred_release> deferral_for(std::span<const std::byte> memory, bool used_by_gpu) {
    if (message_can_reach(memory) || (used_by_gpu && process_.inherited())) return deferred_release{};
    if (!used_by_gpu || !poisoned || !drained_) return std::nullopt;
    if (wait_timed_out_ ? drained_() : poll_for(longest_drain, drained_)) return std::nullopt;
    wait_timed_out_ = true;
    return deferred_release{.held = nullptr, .ready = drained_, .device = device_};
  }

 private:
  /// Halted kernels and aborted messages end well within this. A stream that takes longer may be stuck, and
  /// cudaFree would wait for it.
  static constexpr time_span longest_drain{0.5};

  process_mark process_;
  int device_ = deferred_release::any_device;
  std::function<bool()> drained_;
  std::atomic<bool> wait_timed_out_ = false;
};

class guarded_memory final : public std::pmr::memory_resource {
 public:
  /// `resource_owner` is the backend, if `source` is a user's resource.
  guarded_memory(std::pmr::memory_resource* source, std::shared_ptr<in_flight_work> in_flight,
                 bool used_by_gpu, std::optional<std::weak_ptr<void>> resource_owner = std::nullopt)
      : source_(source),
        in_flight_(std::move(in_flight)),
        used_by_gpu_(used_by_gpu),
        resource_owner_(std::move(resource_owner)) {}

 private:
  void* do_allocate(std::size_t bytes, std::size_t alignment) override {
    return source_->allocate(bytes, alignment);
  }
  void do_deallocate(void* data, std::size_t bytes, std::size_t alignment) override {
    const auto release = [source = source_, bytes, alignment](void* block) {
      source->deallocate(block, bytes, alignment);
    };
    auto later = in_flight_->deferral_for({static_cast<const std::byte*>(data), bytes}, used_by_gpu_);
    if (!later) return release(data);
    later->held = std::shared_ptr<void>(data, release);
    later->resource_owner = resource_owner_;
    deferred_releases::add(*std::move(later));
  }
  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  std::pmr::memory_resource* source_;
  std::shared_ptr<in_flight_work> in_flight_;
  bool used_by_gpu_;
  std::optional<std::weak_ptr<void>> resource_owner_;
};

}  // namespace hmoe::detail
