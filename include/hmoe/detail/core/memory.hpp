// Owning blocks and scratch space, in whichever memory a resource gives.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <memory_resource>
#include <new>
#include <utility>
#include <vector>

#include <hmoe/core/limits.hpp>
#include <hmoe/core/view.hpp>
#include <hmoe/detail/core/deferred_release.hpp>
#include <hmoe/detail/values/integer_math.hpp>
#include <hmoe/detail/values/require.hpp>

namespace hmoe::detail {

/// What cudaMalloc gives and cuBLAS prefers; also whole cache lines.
inline constexpr std::int64_t block_alignment = 256;

class memory_block {
 public:
  memory_block() = default;

  /// `purpose` completes "N bytes for ...", and should name the options that set the size.
  memory_block(std::pmr::memory_resource* resource, std::int64_t bytes, const char* purpose)
      : resource_(resource), bytes_(bytes) {
    try {
      if (bytes > limits::bytes) throw std::bad_alloc();
      if (bytes > 0) data_ = static_cast<std::byte*>(resource->allocate(bytes, block_alignment));
    } catch (const std::bad_alloc&) {
      fail(errc::out_of_memory, "out of memory: asked for ", bytes, " bytes for ", purpose, ".");
    }
  }
  memory_block(memory_block&& other) noexcept { swap(other); }
  memory_block& operator=(memory_block&& other) noexcept {
    swap(other);
    return *this;
  }
  ~memory_block() {
    if (data_ != nullptr) resource_->deallocate(data_, bytes_, block_alignment);
  }

  template <class T = std::byte>
  T* data() const {
    return reinterpret_cast<T*>(data_);
  }
  std::int64_t bytes() const { return bytes_; }

  /// Puts the memory on the deferred list, because a late message may still land there.
  void abandon(deferred_release later) {
    later.held = std::make_shared<memory_block>(std::move(*this));
    deferred_releases::add(std::move(later));
  }

 private:
  void swap(memory_block& other) noexcept {
    std::swap(resource_, other.resource_);
    std::swap(data_, other.data_);
    std::swap(bytes_, other.bytes_);
  }

  std::pmr::memory_resource* resource_ = nullptr;
  std::byte* data_ = nullptr;
  std::int64_t bytes_ = 0;
};

/// Cuts arrays out of one block. With no block it only measures, so that one function both sizes and lays
/// out.
class array_layout {
 public:
  explicit array_layout(std::byte* base = nullptr) : base_(base) {}

  template <class T>
  T* take(std::int64_t count) {
    T* const start = base_ == nullptr ? nullptr : reinterpret_cast<T*>(base_ + used_);
    // Saturates just past the limit, where allocation refuses it.
    constexpr std::int64_t size = sizeof(T);
    used_ =
        std::min(used_ + round_up(std::min(count, limits::bytes) * size, block_alignment), limits::bytes + 1);
    return start;
  }
  std::int64_t used() const { return used_; }

 private:
  std::byte* base_;
  std::int64_t used_ = 0;
};

/// A stack of temporary arrays. It keeps room for whatever it has held, so repeated calls allocate nothing.
class scratch_stack {
 public:
  /// When the stack grows, the new block replaces the unused ones if `can_free()` says that no stream or
  /// graph still needs them. Without `can_free`, all are kept until the end.
  explicit scratch_stack(std::pmr::memory_resource* resource, std::function<bool()> can_free = {})
      : resource_(resource), can_free_(std::move(can_free)) {}

  /// The `can_free` of memory that only the host uses.
  static bool always() { return true; }

  /// Abandons each block for which `deferral_for(block)` gives an entry of the deferred list.
  template <class Deferral>
  void abandon_if(const Deferral& deferral_for) {
    for (memory_block& block : blocks_) {
      if (auto later = deferral_for(block)) block.abandon(*std::move(later));
    }
  }

 private:
  friend class scratch_frame;

  /// Small requests share a block of this size.
  static constexpr std::int64_t least_block_bytes = std::int64_t{1} << 16;

  struct position {
    std::size_t block = 0;
    std::int64_t used = 0;
  };

  std::byte* take(std::int64_t bytes, const char* purpose) {
    bytes = round_up(bytes, block_alignment);
    position found = top_;
    while (found.block < blocks_.size() && found.used + bytes > blocks_[found.block].bytes()) {
      found = {.block = found.block + 1};
    }
    if (found.block >= blocks_.size()) found = grow(bytes, purpose);
    top_ = {.block = found.block, .used = found.used + bytes};
    return blocks_[found.block].data() + found.used;
  }

  position grow(std::int64_t bytes, const char* purpose) {
    const std::size_t in_use = top_.block + (top_.used > 0 ? 1 : 0);
    std::int64_t outgrown = in_use < blocks_.size() ? blocks_.back().bytes() : 0;
    if (in_use < blocks_.size() && can_free_ && can_free_()) {
      for (outgrown = 0; blocks_.size() > in_use; blocks_.pop_back()) outgrown += blocks_.back().bytes();
    }
    // Growing by half bounds the number of allocations when requests creep upwards.
    blocks_.emplace_back(resource_, std::max({bytes, outgrown * 3 / 2, least_block_bytes}), purpose);
    return {.block = blocks_.size() - 1};
  }

  std::pmr::memory_resource* resource_;
  std::function<bool()> can_free_;
  std::vector<memory_block> blocks_;
  position top_;
};

/// Uninitialised arrays that last until the frame ends. Work in one stream may reuse them at once.
class scratch_frame {
 public:
  explicit scratch_frame(scratch_stack& stack) : stack_(stack), start_(stack.top_) {}
  scratch_frame(const scratch_frame&) = delete;
  scratch_frame& operator=(const scratch_frame&) = delete;
  ~scratch_frame() { stack_.top_ = start_; }

  template <class T>
  vector_view<T> take(std::int64_t count,
                      const char* purpose = "scratch space, which grows with the call's sizes") {
    return {reinterpret_cast<T*>(stack_.take(count * std::int64_t{sizeof(T)}, purpose)), count};
  }

  template <class T>
  matrix_view<T> take_matrix(std::int64_t rows, std::int64_t columns) {
    return {take<T>(rows * columns).data, rows, columns};
  }

 private:
  scratch_stack& stack_;
  scratch_stack::position start_;
};

}  // namespace hmoe::detail
