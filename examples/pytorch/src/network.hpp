// A transport that one compiled module makes, and another uses.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <hmoe/core/transport.hpp>

namespace hmoe_torch {

/// `hmoe::transport_traits` describes the members.
class network {
 public:
  virtual ~network() = default;
  virtual int rank() const = 0;
  virtual int size() const = 0;
  virtual hmoe::transport_features features() const = 0;
  virtual void start(const hmoe::batch& messages) = 0;
  virtual bool test() = 0;
  virtual void waiting_for(std::vector<int>& peers) = 0;
  virtual bool abandon() = 0;
  virtual bool notify(std::string_view notice) = 0;
  virtual bool notify_one(int peer, std::string_view notice) = 0;
  virtual std::optional<std::string> poll_notice() = 0;
};

}  // namespace hmoe_torch
