// Finds the inbox in which a view lies.
#pragma once

#include <memory>
#include <utility>

#include <hmoe/detail/dispatch/memory/address_ranges.hpp>
#include <hmoe/detail/values/lease.hpp>
#include <hmoe/detail/values/require.hpp>

namespace hmoe::detail {

/// Every buffer in the process.
using inbox_ranges = address_ranges<std::weak_ptr<inbox_buffer>>;

/// The inbox, of any dispatcher, in which a view starts, if any. Refuses one that was let go.
inline lease live_inbox_at(const char* name, const void* data, bool empty) {
  if (data == nullptr) return {};
  const auto listed = inbox_ranges::find(data);
  std::shared_ptr<inbox_buffer> buffer = listed ? listed->lock() : nullptr;
  // An empty view may point just past other memory. An empty inbox counts, so that all ranks refuse alike.
  if (!buffer || (empty && data != buffer->rows)) return {};
  require(buffer->holders > 0 && buffer->plan != nullptr, name,
          " is stale: it lies in an inbox that was let go. Keep the inbox alive while its rows are in use.");
  return lease(std::move(buffer));
}

}  // namespace hmoe::detail
