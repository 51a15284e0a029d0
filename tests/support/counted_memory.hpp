// A memory resource that knows how much of it is out.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory_resource>

namespace hmoe::test {

class counted_memory final : public std::pmr::memory_resource {
 public:
  explicit counted_memory(std::pmr::memory_resource* source = std::pmr::new_delete_resource())
      : source_(source) {}

  std::int64_t bytes() const { return bytes_; }
  std::int64_t allocations() const { return allocations_; }

 private:
  void* do_allocate(std::size_t bytes, std::size_t alignment) override {
    void* const data = source_->allocate(bytes, alignment);
    bytes_ += static_cast<std::int64_t>(bytes);
    ++allocations_;
    return data;
  }
  void do_deallocate(void* data, std::size_t bytes, std::size_t alignment) override {
    bytes_ -= static_cast<std::int64_t>(bytes);
    source_->deallocate(data, bytes, alignment);
  }
  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  std::pmr::memory_resource* source_;
  std::atomic<std::int64_t> bytes_ = 0;
  std::atomic<std::int64_t> allocations_ = 0;
};

}  // namespace hmoe::test
