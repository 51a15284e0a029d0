// Which ranges of the process's memory its dispatchers hold. One dispatcher cannot tell by itself that a
// pointer belongs to another.
#pragma once

#include <pthread.h>

#include <cstdint>
#include <iterator>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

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
    return std::shared_ptr<void>(&table(), [start](void* /*table*/) {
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

  static locked_ranges& table() {
    // Never destroyed: the user's static objects may give their ranges up at exit.
    static locked_ranges* const one = [] {
      // A forked child has no other thread to finish with the lock.
      const auto unlock = [] { table().mutex.unlock(); };
      pthread_atfork([] { table().mutex.lock(); }, unlock, unlock);
      return new locked_ranges;
    }();
    return *one;
  }
};

}  // namespace hmoe::detail
