// The messages of an abandoned batch that could not be cancelled.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include <hmoe/detail/comm/any_transport.hpp>

namespace hmoe::detail {

struct late_message {
  std::span<const std::byte> memory;
  std::weak_ptr<const void> request;  // whoever tends the request holds this until it ends
};

/// What `transport_traits::late_memory` gives.
inline std::function<byte_spans()> list_late_memory(std::vector<late_message> messages) {
  return [late = std::move(messages)] {
    byte_spans touched;
    for (const late_message& message : late) {
      if (!message.request.expired()) touched.push_back(message.memory);
    }
    return touched;
  };
}

}  // namespace hmoe::detail
