// A transport that lets a test step in.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <hmoe/detail/comm/any_transport.hpp>

namespace hmoe::test {

/// Forwards everything to another transport. The hooks may sleep or throw.
class tapped_transport {
 public:
  template <transport Inner>
  explicit tapped_transport(Inner& inner) : inner_(detail::erase(inner)), offered(inner_->features()) {}

  int rank() const { return inner_->rank(); }
  int size() const { return inner_->size(); }
  transport_features features() const { return offered; }

  void start(const batch& messages) {
    before_start(messages);
    inner_->start(messages);
    after_start(messages);
  }
  bool test() { return on_test(inner_->test()); }
  void waiting_for(std::vector<int>& peers) { inner_->waiting_for(peers); }
  bool abandon() { return on_abandon(inner_->abandon()); }
  bool notify(std::string_view notice) {
    const bool sent = holds_roll_calls && inner_->notify(notice);
    after_notify();
    return sent;
  }
  bool notify_one(int peer, std::string_view notice) {
    return holds_roll_calls && addresses_one && inner_->notify_one(peer, notice);
  }
  std::optional<std::string> poll_notice() {
    in_long_wait();
    return inner_->poll_notice();
  }

 private:
  std::unique_ptr<detail::any_transport> inner_;

 public:
  transport_features offered;
  bool holds_roll_calls = true;
  bool addresses_one = true;
  std::function<void(const batch&)> before_start = [](const batch&) {};
  std::function<void(const batch&)> after_start = [](const batch&) {};
  std::function<bool(bool)> on_test = [](bool done) { return done; };
  std::function<bool(bool)> on_abandon = [](bool promised) { return promised; };
  std::function<void()> after_notify = [] {};
  /// Also while a rank waits for its neighbours' windows.
  std::function<void()> in_long_wait = [] {};
};

}  // namespace hmoe::test
