// Tells host memory from device memory without a CUDA header.
#pragma once

#include <cerrno>
#include <cstdint>

#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace hmoe::detail {

/// Asks the kernel to read the address, which fails cleanly where a load would crash. Device memory is like
/// that.
inline bool is_host_pointer([[maybe_unused]] const void* pointer) {
#ifdef __linux__
  // This call reads its 8-byte argument before it rejects the invalid request, and so changes nothing.
  constexpr std::uintptr_t word = 8;
  const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(pointer) & ~(word - 1);
  return syscall(SYS_rt_sigprocmask, -1, address, nullptr, word) == 0 || errno != EFAULT;
#else
  return true;
#endif
}

}  // namespace hmoe::detail
