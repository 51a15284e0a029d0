// Memory whose release is deferred while a failure leaves work in flight that may still touch it.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <memory_resource>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include <hmoe/detail/comm/any_transport.hpp>
#include <hmoe/detail/core/deadline.hpp>
#include <hmoe/detail/core/deferred_release.hpp>
#include <hmoe/detail/core/memory.hpp>

namespace hmoe::detail {

inline bool any_overlaps(const byte_spans& spans, std::span<const std::byte> memory) {
  return std::ranges::any_of(spans, [&](std::span<const std::byte> span) {
    return std::less{}(span.data(), memory.data() + memory.size()) &&
           std::less{}(memory.data(), span.data() + span.size());
  });
}

/// Gives the system back the pages of a block of the heap that hold none of `kept`. A send to a dead rank
/// never ends, and would otherwise keep the whole block in memory.
inline void discard_pages_outside(byte_spans kept, std::span<std::byte> block) {
  const auto address = [](const std::byte* at) { return reinterpret_cast<std::int64_t>(at); };
  const std::int64_t page = sysconf(_SC_PAGESIZE);
  const std::int64_t start = address(block.data());
  std::erase_if(kept, [&](std::span<const std::byte> span) { return !any_overlaps({span}, block); });
  std::ranges::sort(kept, {}, [&](std::span<const std::byte> span) { return address(span.data()); });
  kept.emplace_back(block.last(0));
  std::int64_t unused = start;
  for (const std::span<const std::byte> span : kept) {
    const std::int64_t first = round_up(unused, page);
    const std::int64_t end = address(span.data()) / page * page;
    if (first < end) madvise(block.data() + (first - start), end - first, MADV_DONTNEED);
    unused = std::max(unused, address(span.data() + span.size()));
  }
}

/// What a failure has left in flight. All of an object's memory shares it, and may outlive the object.
class in_flight_work {
 public:
  std::atomic<bool> poisoned = false;
  /// The transport could not promise that no message will land.
  std::atomic<bool> late_messages = false;
  /// Lists the memory of those messages that are still unfinished. Without it, they may reach any.
  std::function<byte_spans()> late_memory;
  /// Whether that list gets shorter as they end.
  bool late_messages_end = false;

  /// `drained` says whether the object's work on this GPU has ended.
  void watch_gpu(int device, std::function<bool()> drained) {
    device_ = device;
    drained_ = std::move(drained);
  }

  bool message_can_reach(std::span<const std::byte> memory) const {
    return late_messages && (!late_memory || any_overlaps(late_memory(), memory));
  }

  /// Nothing if `memory` can be freed now. Otherwise its entry for the list, still without `held`.
  std::optional<deferred_release> deferral_for(std::span<const std::byte> memory, bool used_by_gpu) {
    if (used_by_gpu && process_.inherited()) return deferred_release{};
    if (message_can_reach(memory)) {
      if (!late_messages_end) return deferred_release{};
      const auto untouched = [late = late_memory, memory, drained = used_by_gpu ? drained_ : nullptr] {
        return !any_overlaps(late(), memory) && (!drained || drained());
      };
      return deferred_release{.held = nullptr,
                              .ready = untouched,
                              .device = used_by_gpu ? device_ : deferred_release::any_device};
    }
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

  /// As `in_flight_work::deferral_for`, for memory from the same source.
  std::optional<deferred_release> deferral_for(std::span<const std::byte> memory) const {
    auto later = in_flight_->deferral_for(memory, used_by_gpu_);
    if (later) later->resource_owner = resource_owner_;
    return later;
  }

 private:
  void* do_allocate(std::size_t bytes, std::size_t alignment) override {
    return source_->allocate(bytes, alignment);
  }
  void do_deallocate(void* data, std::size_t bytes, std::size_t alignment) override {
    const auto release = [source = source_, bytes, alignment](void* block) {
      source->deallocate(block, bytes, alignment);
    };
    const std::span block(static_cast<std::byte*>(data), bytes);
    auto later = deferral_for(block);
    if (!later) return release(data);
    if (source_ == std::pmr::new_delete_resource() && in_flight_->late_memory)
      discard_pages_outside(in_flight_->late_memory(), block);
    later->held = std::shared_ptr<void>(data, release);
    deferred_releases::add(*std::move(later));
  }
  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  std::pmr::memory_resource* source_;
  std::shared_ptr<in_flight_work> in_flight_;
  bool used_by_gpu_;
  std::optional<std::weak_ptr<void>> resource_owner_;
};

}  // namespace hmoe::detail
