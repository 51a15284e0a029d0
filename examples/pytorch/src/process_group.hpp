// A PyTorch process group as an hmoe transport. ops/peers.py makes the calls to torch.distributed.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <hmoe/core/error.hpp>
#include <hmoe/core/transport.hpp>

#include "tensors.hpp"

namespace hmoe_torch {

/// How the latest batch ended, which ops/waiter.py's thread says.
class batch_outcome {
 public:
  void begin() {
    const std::lock_guard lock(mutex_);
    over_ = false;
  }

  void finish(const std::string& failure, const std::vector<int>& suspects) {
    {
      const std::lock_guard lock(mutex_);
      over_ = true;
      failure_ = failure;
      suspects_ = suspects;
    }
    ended_.notify_one();
  }

  /// It sleeps, because a caller that spun would keep a core from the threads that move and end the batch.
  bool await_briefly() {
    std::unique_lock lock(mutex_);
    if (!ended_.wait_for(lock, longest_sleep, [this] { return over_; })) return false;
    if (!failure_.empty()) throw hmoe::error(hmoe::errc::backend, failure_, 0, suspects_);
    return true;
  }

 private:
  /// Longer than a small batch takes, and short beside any deadline.
  static constexpr std::chrono::microseconds longest_sleep{500};

  std::mutex mutex_;
  std::condition_variable ended_;
  bool over_ = true;
  std::string failure_;
  std::vector<int> suspects_;
};

/// Carries host memory over Gloo. With a CUDA executor, hmoe stages device memory for it.
struct gloo_group {
  gloo_group(nb::object python_peers, nb::dlpack::device where)
      : peers(std::move(python_peers)),
        rank(nb::cast<int>(peers.attr("rank"))),
        size(nb::cast<int>(peers.attr("size"))),
        device(where),
        short_receives(nb::cast<bool>(peers.attr("short_receives"))),
        finish(
            nb::cpp_function([batch = latest](const std::string& failure, const std::vector<int>& suspects) {
              batch->finish(failure, suspects);
            })) {}

  nb::object peers;
  int rank;
  int size;
  nb::dlpack::device device;
  bool short_receives;
  std::shared_ptr<batch_outcome> latest = std::make_shared<batch_outcome>();
  /// Python calls it when a batch is over, so that polling never competes for the GIL.
  nb::object finish;
};

/// Also carries device memory over NCCL.
struct nccl_group : gloo_group {};

/// A list of (peer, bytes).
template <class Message>
nb::list lend_messages(std::span<const Message> messages, nb::dlpack::device device) {
  nb::list lent;
  for (const auto& [peer, data, bytes] : messages) {
    const hmoe::matrix_view view{static_cast<const std::uint8_t*>(data), 1, bytes};
    lent.append(nb::make_tuple(peer, lend(view, device, {})));
  }
  return lent;
}

}  // namespace hmoe_torch

template <>
struct hmoe::transport_traits<hmoe_torch::gloo_group> {
  using group = hmoe_torch::gloo_group;

  static int rank(const group& g) { return g.rank; }
  static int size(const group& g) { return g.size; }
  static transport_features features(const group& g) {
    return {.matches_tags = true, .any_thread = true, .short_receives = g.short_receives};
  }

  static void start(group& g, const batch& b) {
    using namespace hmoe_torch;
    const nb::gil_scoped_acquire gil;
    g.latest->begin();
    g.peers.attr("start")(lend_messages(b.sends, cpu), lend_messages(b.receives, cpu), b.tag, g.finish);
  }

  static bool test(group& g) { return g.latest->await_briefly(); }
};

template <>
struct hmoe::transport_traits<hmoe_torch::nccl_group> : transport_traits<hmoe_torch::gloo_group> {
  // NCCL has no tags.
  static transport_features features(const group& /*g*/) { return {.any_thread = true}; }

  static void enqueue(group& g, const batch& b, void* stream) {
    using namespace hmoe_torch;
    const nb::gil_scoped_acquire gil;
    g.peers.attr("enqueue")(lend_messages(b.sends, g.device), lend_messages(b.receives, g.device),
                            reinterpret_cast<std::uintptr_t>(stream));
  }
};
