// Spreads a loop over the host executor's threads.
#pragma once

#include <algorithm>
#include <cstdint>

#include <hmoe/detail/host/backend.hpp>
#include <hmoe/detail/values/integer_math.hpp>

namespace hmoe::detail {

/// Calls `body(first, last)` on consecutive runs of at least `grain` items, one run per thread.
template <class Body>
void parallel_runs([[maybe_unused]] const host_backend& backend, std::int64_t size,
                   [[maybe_unused]] std::int64_t grain, const Body& body) {
#ifdef _OPENMP
  const int runs =
      static_cast<int>(std::min<std::int64_t>(backend.threads(), size / std::max<std::int64_t>(grain, 1)));
  if (runs > 1) {
#pragma omp parallel for num_threads(runs) schedule(static)
    for (int run = 0; run < runs; ++run) body(run_start(size, runs, run), run_start(size, runs, run + 1));
    return;
  }
#endif
  body(std::int64_t{0}, size);
}

}  // namespace hmoe::detail
