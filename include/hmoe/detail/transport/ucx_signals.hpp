// UCX takes over some signals as it is loaded, used or not. This gives them back to the program.
#pragma once

#include <dlfcn.h>
#include <signal.h>
#include <ucs/debug/debug.h>

#include <cstdlib>
#include <cstring>
#include <initializer_list>

namespace hmoe::detail {

inline void take_back_from_ucx(int signal) noexcept {
  // UCX puts back what it found, which would undo a handler that the program has installed since.
  struct sigaction current{};
  Dl_info owner{};
  if (sigaction(signal, nullptr, &current) == 0 &&
      dladdr(reinterpret_cast<void*>(current.sa_handler), &owner) != 0 && owner.dli_fname != nullptr &&
      std::strstr(owner.dli_fname, "libucs") != nullptr)
    ucs_debug_disable_signal(signal);
}

/// It runs as the program or library is loaded, which is after UCX.
inline const bool ucx_signals_taken_back = []() noexcept {
  if (std::getenv("UCX_DEBUG_SIGNO") == nullptr) take_back_from_ucx(SIGHUP);
  if (std::getenv("UCX_HANDLE_ERRORS") == nullptr && std::getenv("UCX_ERROR_SIGNALS") == nullptr) {
    for (const int signal : {SIGILL, SIGSEGV, SIGBUS, SIGFPE}) take_back_from_ucx(signal);
  }
  return true;
}();

}  // namespace hmoe::detail
