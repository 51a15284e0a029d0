// Network libraries report the open-file limit as a hang or an unnamed error, so failures check it
// themselves.
#pragma once

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <string>

#include <hmoe/detail/values/require.hpp>

namespace hmoe::detail {

/// Completes "rank 3 ...". Empty unless this process is at its limit.
inline std::string open_file_problem() {
  // A connection that failed has given its descriptors back, so having one left proves nothing.
  constexpr int ample = 4;
  std::array<int, ample> probes{};
  bool exhausted = false;
  for (int& probe : probes) {
    probe = open("/", O_RDONLY | O_CLOEXEC);
    exhausted = exhausted || (probe < 0 && errno == EMFILE);
  }
  for (const int probe : probes) {
    if (probe >= 0) close(probe);
  }
  rlimit files{};
  if (!exhausted || getrlimit(RLIMIT_NOFILE, &files) != 0) return "";
  return text("is at its limit of ", files.rlim_cur,
              " open files, and each connection needs one: raise ulimit -n, or use the rail algorithm.");
}

}  // namespace hmoe::detail
