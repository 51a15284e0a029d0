// Turns exceptions into statuses, so that none crosses into C.
#pragma once

#include <cxxabi.h>

#include <hmoe/hmoe.h>

namespace hmoe::c {

/// Call it while handling the exception. It becomes this thread's last error.
hmoe_status note_failure() noexcept;

template <class Body>
hmoe_status guarded(const Body& body) {
  try {
    body();
    return HMOE_SUCCESS;
  } catch (const abi::__forced_unwind&) {
    throw;  // a cancelled thread, which the C library would otherwise abort
  } catch (...) {
    return note_failure();
  }
}

}  // namespace hmoe::c
