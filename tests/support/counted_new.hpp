// Replaces operator new with one that counts, so one source of a program may include it. The sanitizers have
// their own.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <new>

// NOLINTBEGIN(misc-definitions-in-headers): a replacement may not be inline
namespace {

std::atomic<std::int64_t> allocations = 0;
std::atomic<std::int64_t> releases = 0;

[[gnu::noinline]] void* counted_allocation(std::size_t bytes, std::size_t alignment) {
  void* data = nullptr;
  if (posix_memalign(&data, std::max(alignment, alignof(std::max_align_t)), bytes) != 0)
    throw std::bad_alloc();
  ++allocations;
  return data;
}

[[gnu::noinline]] void counted_release(void* data) {
  if (data != nullptr) ++releases;
  std::free(data);
}

}  // namespace

void* operator new(std::size_t bytes) { return counted_allocation(bytes, 1); }
void* operator new(std::size_t bytes, std::align_val_t alignment) {
  return counted_allocation(bytes, static_cast<std::size_t>(alignment));
}
void operator delete(void* data) noexcept { counted_release(data); }
void operator delete(void* data, std::size_t /*bytes*/) noexcept { counted_release(data); }
void operator delete(void* data, std::align_val_t /*alignment*/) noexcept { counted_release(data); }
void operator delete(void* data, std::size_t /*bytes*/, std::align_val_t /*alignment*/) noexcept {
  counted_release(data);
}
// NOLINTEND(misc-definitions-in-headers)
