// Whether a collective routing call's exchanges can be trusted, found with no exchange of its own.
//
// Each rank adds a fingerprint of its options to a sum that the call makes anyway. And once an exchange has
// failed on a GPU, it and all later ones deliver integers of -1.
#pragma once

#include <cstdint>

#include <hmoe/detail/routing/rank_sums.hpp>
#include <hmoe/detail/values/integer_math.hpp>
#include <hmoe/detail/values/require.hpp>

namespace hmoe::detail {

/// 40 bits, so that the sum over any number of ranks fits.
template <class... Options>
std::int64_t fingerprint_of(Options... options) {
  constexpr int spare_bits = 24;
  std::uint64_t hash = 0;
  ((hash = mix(hash, static_cast<std::uint64_t>(options))), ...);
  return static_cast<std::int64_t>(hash >> spare_bits);
}

/// A GPU call does not wait to read this, so its steps write NaN where it has failed.
struct exchange_check {
  const std::int64_t* sum = nullptr;  ///< Of the fingerprints.
  std::int64_t if_same = 0;
  const std::int32_t* last_gathered =
      nullptr;  ///< A count from the call's last exchange, if that is another.

  HMOE_HOST_DEVICE bool failed() const {
    return (sum != nullptr && *sum != if_same) || (last_gathered != nullptr && *last_gathered < 0);
  }
};

/// Sums all but the last of `values` over the ranks, and uses the last for the check. On the host, every rank
/// throws if the options differ.
template <class Backend>
exchange_check sum_with_same_options(const any_scope<Backend>& scope, vector_view<std::int64_t> values,
                                     std::int64_t fingerprint, const char* options) {
  if (!scope.is_collective()) return {};
  Backend& backend = scope.backend();
  std::int64_t* const last = values.data + values.size - 1;
  run(backend, each(1, fill_with<std::int64_t>{last, fingerprint}));
  sum_over_ranks(scope, values);
  const exchange_check check{last, fingerprint * scope.size()};
  if (backend.host_can_read && check.failed())
    fail(errc::disagreement, "ranks disagree on ", options, "; give every rank the same.");
  return check;
}

}  // namespace hmoe::detail
