// The last error, and what the library says of itself.
#include "status.hpp"

#include <algorithm>
#include <array>
#include <exception>
#include <optional>
#include <vector>

#include <hmoe/detail/values/require.hpp>
#include <hmoe/version.hpp>

namespace hmoe::c {
namespace {

static_assert(HMOE_INVALID_ARGUMENT == 1 + static_cast<int>(errc::invalid_argument) &&
              HMOE_POISONED == 1 + static_cast<int>(errc::poisoned));

struct failure_record {
  const char* text = "";
  std::optional<error> failure;
  std::vector<int> suspects;
};
thread_local failure_record last_failure;

error current_error() {
  try {
    throw;
  } catch (const std::exception& failure) {
    return detail::as_error(failure);
  } catch (...) {
    return {errc::backend, "an exception of unknown type."};
  }
}

}  // namespace

hmoe_status note_failure() noexcept {
  try {
    const error& failure = last_failure.failure.emplace(current_error());
    last_failure.text = failure.what();
    last_failure.suspects = failure.suspects();
    return 1 + static_cast<hmoe_status>(failure.code());
  } catch (...) {
    last_failure = {.text = "hmoe: out of host memory.", .failure = {}, .suspects = {}};
    return HMOE_OUT_OF_MEMORY;
  }
}

}  // namespace hmoe::c

using hmoe::c::last_failure;

const char* hmoe_status_name(hmoe_status status) {
  constexpr std::array names{"success",  "invalid argument", "disagreement",
                             "overflow", "out of memory",    "out of order",
                             "timeout",  "backend failure",  "poisoned"};
  return 0 <= status && status < std::ssize(names) ? names[status] : "unknown status";
}

const char* hmoe_last_error() { return last_failure.text; }

int32_t hmoe_last_native_code() { return last_failure.failure ? last_failure.failure->native_code() : 0; }

int32_t hmoe_last_suspects(int32_t* ranks, int32_t room) {
  const auto count = static_cast<int32_t>(last_failure.suspects.size());
  if (ranks != nullptr) std::copy_n(last_failure.suspects.begin(), std::clamp(room, 0, count), ranks);
  return count;
}

int32_t hmoe_version() { return HMOE_VERSION; }

uint32_t hmoe_backends() {
  return HMOE_WITH_MPI * HMOE_HAS_MPI | HMOE_WITH_UCX * HMOE_HAS_UCX | HMOE_WITH_CUDA * HMOE_HAS_CUDA |
         HMOE_WITH_NCCL * HMOE_HAS_NCCL;
}
