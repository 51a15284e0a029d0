// A transport behind virtual calls, with defaults for its optional parts, so that all above is compiled once.
#pragma once

#include <unistd.h>

#include <atomic>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <hmoe/core/transport.hpp>

namespace hmoe::detail {

inline std::string host_name() {
  constexpr std::size_t longest_posix_name = 255;
  // Not a std::array: nvcc 13.0 would spell every other array of this length with our local constant.
  std::string name(longest_posix_name + 1, '\0');
  gethostname(name.data(), longest_posix_name);
  name.resize(name.find('\0'));
  return name;
}

using byte_spans = std::vector<std::span<const std::byte>>;

class any_transport {
 public:
  virtual ~any_transport() = default;
  /// The same for all users of one transport.
  virtual const void* address() const = 0;
  virtual int rank() const = 0;
  virtual int size() const = 0;
  virtual void start(const batch& messages) = 0;
  virtual bool test() = 0;
  virtual transport_features features() const = 0;
  virtual std::string node_name() const = 0;
  /// Returns false if the transport cannot tell.
  virtual bool waiting_for(std::vector<int>& peers) = 0;
  virtual bool abandon() = 0;
  /// Empty if the transport cannot tell.
  virtual std::function<byte_spans()> late_memory() = 0;
  virtual bool can_enqueue() const = 0;
  virtual void enqueue(const batch& messages, void* stream) = 0;
  /// Empty if the transport has none.
  virtual std::function<void()> interrupter() = 0;
  /// A flag, if the transport has one, that is set once a rank has left for good. It may outlive the
  /// transport.
  virtual std::shared_ptr<const std::atomic<bool>> rank_left() const = 0;
  virtual bool notify(std::string_view notice) = 0;
  virtual bool notify_one(int peer, std::string_view notice) = 0;
  virtual std::optional<std::string> poll_notice() = 0;
};

template <transport T>
class erased_transport : public any_transport {
  using traits = transport_traits<T>;
  static constexpr bool has_enqueue = requires(T& t, const batch& b) { traits::enqueue(t, b, nullptr); };

 public:
  explicit erased_transport(T& target) : target_(target) {}

  const void* address() const override {
    // A transport that others derive from names itself, since the two types' addresses may differ.
    if constexpr (requires { transport_address(target_); })
      return transport_address(target_);
    else
      return std::addressof(target_);
  }
  int rank() const override { return traits::rank(target_); }
  int size() const override { return traits::size(target_); }
  void start(const batch& messages) override { traits::start(target_, messages); }
  bool test() override { return traits::test(target_); }

  transport_features features() const override {
    if constexpr (requires { traits::features(target_); })
      return traits::features(target_);
    else
      return {};
  }
  std::string node_name() const override {
    if constexpr (requires { traits::node_name(target_); })
      return traits::node_name(target_);
    else
      return host_name();
  }
  bool waiting_for([[maybe_unused]] std::vector<int>& peers) override {
    constexpr bool can_tell = requires { traits::waiting_for(target_, peers); };
    if constexpr (can_tell) traits::waiting_for(target_, peers);
    return can_tell;
  }
  bool abandon() override {
    if constexpr (requires { traits::abandon(target_); })
      return traits::abandon(target_);
    else
      return false;
  }
  std::function<byte_spans()> late_memory() override {
    if constexpr (requires { traits::late_memory(target_); })
      return traits::late_memory(target_);
    else
      return {};
  }
  bool can_enqueue() const override { return has_enqueue; }
  void enqueue([[maybe_unused]] const batch& messages, [[maybe_unused]] void* stream) override {
    if constexpr (has_enqueue) traits::enqueue(target_, messages, stream);
  }
  std::function<void()> interrupter() override {
    if constexpr (requires { traits::interrupter(target_); })
      return traits::interrupter(target_);
    else
      return {};
  }
  std::shared_ptr<const std::atomic<bool>> rank_left() const override {
    if constexpr (requires { rank_left_flag(target_); })
      return rank_left_flag(target_);
    else
      return nullptr;
  }
  bool notify([[maybe_unused]] std::string_view notice) override {
    if constexpr (requires { traits::notify(target_, notice); })
      return traits::notify(target_, notice);
    else
      return false;
  }
  bool notify_one([[maybe_unused]] int peer, [[maybe_unused]] std::string_view notice) override {
    if constexpr (requires { traits::notify_one(target_, peer, notice); })
      return traits::notify_one(target_, peer, notice);
    else
      return false;
  }
  std::optional<std::string> poll_notice() override {
    if constexpr (requires { traits::poll_notice(target_); })
      return traits::poll_notice(target_);
    else
      return std::nullopt;
  }

 private:
  T& target_;
};

template <transport T>
std::unique_ptr<any_transport> erase(T& target) {
  return std::make_unique<erased_transport<T>>(target);
}

/// The transport of a rank that has no peers, and so no messages.
struct single_rank_transport {
  static int rank() { return 0; }
  static int size() { return 1; }
  static void start(const batch& /*messages*/) {}
  static bool test() { return true; }
};

inline std::unique_ptr<any_transport> make_single_rank_transport() {
  struct holder {
    single_rank_transport target;
  };
  struct owner : holder, erased_transport<single_rank_transport> {
    owner() : erased_transport(target) {}
  };
  return std::make_unique<owner>();
}

}  // namespace hmoe::detail
