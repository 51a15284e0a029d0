// Reads a routing's ids, for planning, counting and capacity alike.
#pragma once

#include <cstdint>

#include <hmoe/core/routing.hpp>
#include <hmoe/detail/values/any_view.hpp>
#include <hmoe/detail/values/integer_math.hpp>

namespace hmoe::detail {

/// Ids of either width, as one list: choice i is column i % k of token i / k.
struct choice_ids {
  const void* data = nullptr;
  std::int64_t stride = 0;
  bool wide = false;  // 64 bits
  std::int64_t tokens = 0;
  std::int32_t k = 1;
  std::int32_t experts = 0;
  const std::int32_t* live_tokens = nullptr;
  std::int64_t first_token = 0;  // of the batch that `live_tokens` counts, if this is a part of it

  /// `ids` has been checked.
  static choice_ids of(const any_view& ids, const std::int32_t* live_tokens, std::int64_t experts) {
    return {ids.data,
            ids.stride,
            ids.element_bytes == sizeof(std::int64_t),
            ids.rows,
            static_cast<std::int32_t>(ids.columns),
            static_cast<std::int32_t>(experts),
            live_tokens};
  }

  HMOE_HOST_DEVICE std::int64_t size() const { return tokens * k; }

  HMOE_HOST_DEVICE std::int64_t live_size() const {
    if (live_tokens == nullptr) return size();
    return larger<std::int64_t>(0, smaller(*live_tokens - first_token, tokens)) * k;
  }

  // Choices are numbered within 32 bits, where dividing is much cheaper.
  HMOE_HOST_DEVICE std::int32_t token_of(std::int64_t i) const {
    return static_cast<std::int32_t>(static_cast<std::uint32_t>(i) / static_cast<std::uint32_t>(k));
  }
  HMOE_HOST_DEVICE std::int32_t choice_of(std::int64_t i) const {
    return static_cast<std::int32_t>(static_cast<std::uint32_t>(i) % static_cast<std::uint32_t>(k));
  }

  /// Where choice i is in a `[tokens, k]` matrix of this stride.
  HMOE_HOST_DEVICE std::int64_t offset(std::int64_t i, std::int64_t row_stride) const {
    return row_stride == k ? i : i + token_of(i) * (row_stride - k);
  }

  HMOE_HOST_DEVICE std::int64_t id(std::int64_t i) const {
    const std::int64_t at = offset(i, stride);
    return wide ? static_cast<const std::int64_t*>(data)[at] : static_cast<const std::int32_t*>(data)[at];
  }

  /// `no_expert` for padding, and for an id out of range.
  HMOE_HOST_DEVICE std::int32_t expert(std::int64_t i) const {
    const std::int64_t value = i < live_size() ? id(i) : no_expert;
    return 0 <= value && value < experts ? static_cast<std::int32_t>(value) : no_expert;
  }

  /// Of a choice with no expert: whether that is for a bad id.
  HMOE_HOST_DEVICE bool is_bad(std::int64_t i) const { return i < live_size() && id(i) != no_expert; }
};

}  // namespace hmoe::detail
