// Thread ranks behind the C API's callbacks.
#pragma once

#include <optional>
#include <string>

#include <hmoe/transport/threads.hpp>

#include "support/c_api.hpp"

namespace hmoe::test {

class thread_callbacks {
 public:
  static constexpr std::int32_t failed = 42;

  explicit thread_callbacks(thread_transport& inner) : inner_(inner) {}

  hmoe_transport_callbacks table() {
    auto calls = sized<hmoe_transport_callbacks>();
    calls.user = this;
    calls.rank = inner_.rank();
    calls.size = inner_.size();
    calls.features = HMOE_MATCHES_TAGS | HMOE_ANY_THREAD | HMOE_SHORT_RECEIVES | HMOE_WITHDRAWS_BATCHES;
    calls.start = [](void* user, const hmoe_batch* next) {
      return on(user, [&](auto& self) { self.start(*next); });
    };
    calls.test = [](void* user, std::int32_t* done) {
      return on(user, [&](auto& self) { *done = self.inner_.test(); });
    };
    calls.abandon = [](void* user, std::int32_t* untouched) {
      return on(user, [&](auto& self) { *untouched = self.inner_.abandon(); });
    };
    calls.notify_one = [](void* user, std::int32_t peer, const void* notice, std::size_t bytes) {
      return on(user,
                [&](auto& self) { self.inner_.notify_one(peer, {static_cast<const char*>(notice), bytes}); });
    };
    calls.poll_notice = [](void* user, const void** notice, std::size_t* bytes) {
      return on(user, [&](auto& self) {
        if (!(self.heard_ = self.inner_.poll_notice())) return;
        *notice = self.heard_->data();
        *bytes = self.heard_->size();
      });
    };
    return calls;
  }

  bool broken = false;

 private:
  template <class Body>
  static std::int32_t on(void* user, const Body& body) try {
    body(*static_cast<thread_callbacks*>(user));
    return 0;
  } catch (const error&) {
    return failed;
  }

  void start(const hmoe_batch& next) {
    if (broken) throw error(errc::backend, "the cable broke.");
    std::vector<outgoing_message> sends;
    std::vector<incoming_message> receives;
    for (const auto& [peer, data, bytes] : std::span(next.sends, next.send_count))
      sends.push_back({peer, data, bytes});
    for (const auto& [peer, data, bytes] : std::span(next.receives, next.receive_count))
      receives.push_back({peer, data, bytes});
    inner_.start({sends, receives, next.tag, next.open_sizes != 0});
  }

  thread_transport& inner_;
  std::optional<std::string> heard_;
};

struct c_rank {
  executor exec;
  int rank;
  hmoe_transport* world;
  thread_callbacks& callbacks;
};

class CApi : public on_device {
 protected:
  void SetUp() override {
    on_device::SetUp();
    if (share_a_gpu(3)) GTEST_SKIP() << "needs a GPU for each rank";
  }

  template <class Body>
  static void on_c_ranks(int ranks, const Body& body) {
    run_thread_ranks(ranks, [&](thread_transport& inner) {
      thread_callbacks callbacks(inner);
      const hmoe_transport_callbacks table = callbacks.table();
      const owned world(hmoe_transport_destroy, hmoe_transport_create_callbacks, &table);
      body(c_rank{make_executor(inner.rank()), inner.rank(), world, callbacks});
    });
  }

  /// Two ranks, with a node each.
  static const hmoe_exchange_options* two_nodes() {
    static constexpr std::int32_t labels[] = {7, 8};
    static const hmoe_exchange_options options{sizeof options, HMOE_RAIL, 0, 0, labels, 0};
    return &options;
  }
};

}  // namespace hmoe::test
