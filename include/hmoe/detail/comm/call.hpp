// What identifies a collective call, so that ranks in different calls never take each other's data.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

#include <hmoe/detail/values/integer_math.hpp>
#include <hmoe/detail/values/require.hpp>

namespace hmoe::detail {

enum class operation : std::uint8_t {
  construction,
  all_to_all,
  all_to_all_v,
  all_gather,
  barrier,
  calibrate,
  plan,
  dispatch,
  combine,
  dispatch_backward,
  combine_backward,
  set_placement,
  move_experts,
  sum_replicas,
  direct_dispatch,
  dispatch_tokens,
  dispatch_shared,
  wait_for_work,
  users_code,  // between calls
};

inline const char* name_of(operation which) {
  static constexpr std::array names{"construction",
                                    "all_to_all",
                                    "all_to_all_v",
                                    "all_gather",
                                    "barrier",
                                    "calibrate",
                                    "plan",
                                    "dispatch",
                                    "combine",
                                    "dispatch_backward",
                                    "combine_backward",
                                    "set_placement",
                                    "move_experts",
                                    "sum_replicas",
                                    "dispatch with a routing",
                                    "dispatch_tokens",
                                    "dispatch_shared",
                                    "wait_for_work",
                                    "its own code"};
  return names.at(static_cast<std::size_t>(which));
}

struct call {
  operation what = operation::construction;
  std::int64_t bytes = 0;     // of a row or block; 0 if the call has none
  std::uint64_t form = 0;     // whatever else must agree: element type, flags, tables
  std::uint64_t plan = 0;     // the number of the call that made the plan; 0 if the call has none
  std::uint64_t object = 0;   // agreed at construction
  std::uint64_t number = 0;   // counts the object's calls
  std::uint64_t refused = 0;  // counts those that this rank refused, which took no number

  HMOE_HOST_DEVICE std::uint64_t tag() const {
    return mix(mix(mix(mix(mix(object + refused, number), static_cast<std::uint64_t>(what)), bytes), form),
               plan);
  }
};

/// An object's latest calls. Some calls wait for nobody, so ranks that have parted ways may be a few apart.
class recent_calls {
 public:
  void add(const call& latest) { calls_[latest.number % calls_.size()] = latest; }

  /// This rank's call with that one's object and number, if it is remembered.
  const call* counterpart(const call& other) const {
    const call& own = calls_[other.number % calls_.size()];
    return other.number != 0 && own.number == other.number && own.object == other.object ? &own : nullptr;
  }

  /// The earliest of this rank's calls in whose place the other made a different one.
  const call* first_unlike(const recent_calls& other) const {
    const call* first = nullptr;
    for (const call& theirs : other.calls_) {
      const call* const own = counterpart(theirs);
      if (own != nullptr && own->tag() != theirs.tag() && (first == nullptr || own->number < first->number))
        first = own;
    }
    return first;
  }

 private:
  /// Enough for the calls of one layer, of which one always waits for the peers.
  std::array<call, 4> calls_{};
};

inline std::string describe(const call& which) {
  std::string said = name_of(which.what);
  const bool of_rows = which.plan != 0 || which.what == operation::direct_dispatch ||
                       which.what == operation::dispatch_tokens || which.what == operation::dispatch_shared;
  if (which.bytes != 0) said += text(" of ", which.bytes, of_rows ? "-byte rows" : "-byte blocks");
  if (which.plan != 0) said += text(" with the plan from call ", which.plan);
  if (which.refused != 0)
    said += text(" after refusing ", which.refused, which.refused == 1 ? " call" : " calls");
  return said;
}

}  // namespace hmoe::detail
