// Which ranges of the process's memory its dispatchers hold. One dispatcher cannot tell by itself that a
// pointer belongs to another.
#pragma once

#include <cstdint>
#include <iterator>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include <hmoe/detail/core/process.hpp>

namespace hmoe::detail {

/// Disjoint ranges, each with a `Value`. There is one table for each type of value.
template <class Value>
class address_ranges {
 public:
  /// The range stays listed while the result lives. Null if it overlaps one that is listed.
  static std::shared_ptr<void> claim(const void* data, std::int64_t bytes, Value value) {
    const auto start = reinterpret_cast<std::uintptr_t>(data);
    const std::uintptr_t end = start + bytes;
    {
      const std::lock_guard lock(table().mutex);
      const auto after = table().ranges.lower_bound(end);
      if (after != table().ranges.begin() && std::prev(after)->second.end > start) return nullptr;
      table().ranges.emplace(start, range{end, std::move(value)});
    }
    return std::shared_ptr<void>(&table(), [start](void* listed_in) {
      if (listed_in != &table()) return;  // a forked child has a table of its own
      const std::lock_guard lock(table().mutex);
      table().ranges.erase(start);
    });
  }

  /// The value of the range that holds this address.
  static std::optional<Value> find(const void* data) {
    const auto at = reinterpret_cast<std::uintptr_t>(data);
    const std::lock_guard lock(table().mutex);
    const auto after = table().ranges.upper_bound(at);
    if (after == table().ranges.begin() || std::prev(after)->second.end <= at) return std::nullopt;
    return std::prev(after)->second.value;
  }

 private:
  struct range {
    std::uintptr_t end;
    Value value;
  };
  struct locked_ranges {
    std::mutex mutex;
    std::map<std::uintptr_t, range> ranges;
  };

  static locked_ranges& table() { return process_wide<locked_ranges>(); }
};

}  // namespace hmoe::detail
