// Where the experts are, for the routing calls that depend on it: in a user's table, or else in even runs.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include <hmoe/detail/core/memory.hpp>
#include <hmoe/detail/core/steps.hpp>
#include <hmoe/dispatch/placement.hpp>

namespace hmoe::detail {

/// Carries numbers to the executor as a step's arguments. A graph keeps those, whereas it would replay a copy
/// from host memory that may be gone.
struct listed_numbers {
  /// Well within the 4 KiB that a kernel's arguments may have.
  static constexpr std::int64_t most = 512;
  std::int32_t* to;
  std::int32_t values[most];

  HMOE_HOST_DEVICE void operator()(std::int64_t i) const { to[i] = values[i]; }
};

/// Gives `value(i)` for each i below `count`, in the executor's memory.
template <class Backend, class Value>
const std::int32_t* list_numbers(Backend& backend, scratch_frame& frame, std::int64_t count,
                                 const Value& value) {
  std::int32_t* const all = frame.take<std::int32_t>(count).data;
  for (std::int64_t first = 0; first < count; first += listed_numbers::most) {
    listed_numbers some{all + first, {}};
    const std::int64_t size = std::min(listed_numbers::most, count - first);
    for (std::int64_t i = 0; i < size; ++i) some.values[i] = value(first + i);
    run(backend, each(size, some));
  }
  return all;
}

/// The slots of all ranks, as steps read them. Without the two tables they are those of `placement::even`.
struct expert_places {
  std::int32_t slots;
  std::int32_t ranks;
  const std::int32_t* first_slots = nullptr;  // by rank, and one more
  const std::int32_t* experts = nullptr;      // by slot

  HMOE_HOST_DEVICE std::int64_t first_slot(std::int64_t rank) const {
    return first_slots == nullptr ? run_start(slots, ranks, rank) : first_slots[rank];
  }
  HMOE_HOST_DEVICE std::int64_t slots_of(std::int64_t rank) const {
    return first_slot(rank + 1) - first_slot(rank);
  }
  HMOE_HOST_DEVICE std::int32_t expert(std::int64_t rank, std::int64_t own_slot) const {
    const std::int64_t slot = first_slot(rank) + own_slot;
    return experts == nullptr ? static_cast<std::int32_t>(slot) : experts[slot];
  }
};

/// The same on the host, once checked against the call.
class checked_places {
 public:
  checked_places(const placement* table, std::int64_t experts, int ranks)
      : table_(table), even_{static_cast<std::int32_t>(experts), ranks} {
    if (table == nullptr) return;
    require(table->experts() == experts && table->ranks() == ranks, "the placement has ", table->experts(),
            " experts on ", table->ranks(), " ranks, but the call has ", experts, " on ", ranks, ".");
  }

  void refuse_replicas(const char* user) const {
    require(table_ == nullptr || std::ssize(table_->slots()) == table_->experts(), user,
            " needs a placement without replicas, since only a plan shares an expert's rows among them.");
  }

  std::int64_t slots_of(int rank) const {
    return table_ == nullptr ? even_.slots_of(rank) : std::ssize(table_->experts_of(rank));
  }

  template <class Backend>
  expert_places on_executor(Backend& backend, scratch_frame& frame) const {
    if (table_ == nullptr) return even_;
    const std::int64_t slots = std::ssize(table_->slots());
    return {static_cast<std::int32_t>(slots), even_.ranks,
            list_numbers(backend, frame, even_.ranks + 1,
                         [&](std::int64_t rank) { return table_->first_slot(static_cast<int>(rank)); }),
            list_numbers(backend, frame, slots, [&](std::int64_t slot) { return table_->slots()[slot]; })};
  }

  /// Whether the ranks hold two different experts.
  bool hold_two_experts(std::span<const int> ranks) const {
    std::int32_t seen = -1;
    for (const int rank : ranks) {
      for (std::int64_t slot = 0; slot < slots_of(rank); ++slot) {
        const std::int32_t expert =
            table_ == nullptr ? even_.expert(rank, slot) : table_->experts_of(rank)[slot];
        if (seen >= 0 && expert != seen) return true;
        seen = expert;
      }
    }
    return false;
  }

 private:
  const placement* table_;
  expert_places even_;
};

}  // namespace hmoe::detail
