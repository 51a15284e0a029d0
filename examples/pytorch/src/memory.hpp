// PyTorch's allocator as a memory resource, so that its statistics and its cache cover hmoe's memory.
#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <memory_resource>
#include <new>
#include <unordered_map>
#include <utility>

namespace hmoe_torch {

class torch_memory final : public std::pmr::memory_resource {
 public:
  /// `allocate(n)` returns a tensor of n bytes, or raises MemoryError.
  explicit torch_memory(nanobind::object allocate) : allocate_(std::move(allocate)) {}

 private:
  void* do_allocate(std::size_t bytes, std::size_t alignment) override {
    const nanobind::gil_scoped_acquire gil;
    std::size_t room = bytes + alignment;
    try {
      nanobind::object block = allocate_(room);
      // NOLINTNEXTLINE(performance-no-int-to-ptr): Python has no pointers
      void* start = reinterpret_cast<void*>(nanobind::cast<std::uintptr_t>(block.attr("data_ptr")()));
      std::align(alignment, bytes, start, room);
      blocks_[start] = block.release();
      return start;
    } catch (const nanobind::python_error& failure) {
      if (failure.matches(PyExc_MemoryError)) throw std::bad_alloc();
      throw;
    }
  }

  void do_deallocate(void* start, std::size_t /*bytes*/, std::size_t /*alignment*/) override {
    const nanobind::gil_scoped_acquire gil;
    blocks_.extract(start).mapped().dec_ref();
  }

  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  nanobind::object allocate_;
  // Bare references, so that a block which hmoe abandons after a failure is never freed.
  std::unordered_map<void*, nanobind::handle> blocks_;
};

}  // namespace hmoe_torch
