// A transport whose members are C functions.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "arguments.hpp"

namespace hmoe::c {

inline void check_callback(const char* name, std::int32_t code) {
  if (code != 0)
    throw error(errc::backend, detail::text("the callback ", name, " returned ", code, "."), code);
}

class callback_transport {
 public:
  explicit callback_transport(const hmoe_transport_callbacks& calls)
      : calls_(calls), node_(calls.node_name == nullptr ? detail::host_name() : calls.node_name) {
    detail::require_in_range("size", calls.size, 1, limits::ranks);
    detail::require_in_range("rank", calls.rank, 0, calls.size - 1);
    require(calls.start != nullptr && calls.test != nullptr, "the callbacks need start and test.");
    require((calls.notify_one == nullptr) == (calls.poll_notice == nullptr),
            "the callbacks need both notify_one and poll_notice, or neither.");
    require(calls.features < std::uint64_t{2} * HMOE_WITHDRAWS_BATCHES,
            "features has a bit that this libhmoe does not know.");
    require(!has(HMOE_WITHDRAWS_BATCHES) || calls.abandon != nullptr,
            "HMOE_WITHDRAWS_BATCHES needs abandon.");
  }

  int rank() const { return calls_.rank; }
  int size() const { return calls_.size; }
  std::string node_name() const { return node_; }
  transport_features features() const {
    return {.matches_tags = has(HMOE_MATCHES_TAGS),
            .device_memory = has(HMOE_DEVICE_MEMORY),
            .any_thread = has(HMOE_ANY_THREAD),
            .network_message_bytes = calls_.network_message_bytes,
            .short_receives = has(HMOE_SHORT_RECEIVES),
            .withdraws_batches = has(HMOE_WITHDRAWS_BATCHES)};
  }

  void start(const batch& messages) {
    messages_.clear();
    for (const auto& [peer, data, bytes] : messages.sends)
      messages_.push_back({peer, const_cast<void*>(data), bytes});
    for (const auto& [peer, data, bytes] : messages.receives) messages_.push_back({peer, data, bytes});
    batch_ = {messages_.data(),         messages.sends.size(), messages_.data() + messages.sends.size(),
              messages.receives.size(), messages.tag,          messages.open_sizes ? 1 : 0};
    check_callback("start", calls_.start(calls_.user, &batch_));
  }

  bool test() const {
    std::int32_t done = 0;
    check_callback("test", calls_.test(calls_.user, &done));
    return done != 0;
  }

  bool abandon() const {
    std::int32_t untouched = 0;
    if (calls_.abandon != nullptr) check_callback("abandon", calls_.abandon(calls_.user, &untouched));
    return untouched != 0;
  }

  bool notify(std::string_view notice) const {
    for (int peer = 0; peer < size(); ++peer) notify_one(peer, notice);
    return calls_.notify_one != nullptr;
  }

  bool notify_one(int peer, std::string_view notice) const {
    if (calls_.notify_one == nullptr) return false;
    if (peer != rank())
      check_callback("notify_one", calls_.notify_one(calls_.user, peer, notice.data(), notice.size()));
    return true;
  }

  std::optional<std::string> poll_notice() const {
    const void* notice = nullptr;
    std::size_t bytes = 0;
    if (calls_.poll_notice != nullptr)
      check_callback("poll_notice", calls_.poll_notice(calls_.user, &notice, &bytes));
    if (notice == nullptr) return std::nullopt;
    return std::string(static_cast<const char*>(notice), bytes);
  }

 private:
  bool has(std::uint64_t feature) const { return (calls_.features & feature) != 0; }

  hmoe_transport_callbacks calls_;
  std::string node_;
  std::vector<hmoe_message> messages_;
  hmoe_batch batch_{};
};

}  // namespace hmoe::c
