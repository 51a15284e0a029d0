// A PyTorch process group as an hmoe transport. ops/peers.py makes the calls to torch.distributed.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <hmoe/core/error.hpp>
#include <hmoe/core/transport.hpp>

#include "tensors.hpp"

namespace hmoe_torch {

/// Carries host memory over Gloo. With a CUDA executor, hmoe stages device memory for it.
struct gloo_group {
  struct outcome {
    std::atomic<bool> over = true;
    std::string failure;
    std::vector<int> suspects;
  };

  gloo_group(nb::object python_peers, nb::dlpack::device where)
      : peers(std::move(python_peers)),
        rank(nb::cast<int>(peers.attr("rank"))),
        size(nb::cast<int>(peers.attr("size"))),
        device(where),
        finish(
            nb::cpp_function([batch = latest](const std::string& failure, const std::vector<int>& suspects) {
              batch->suspects = suspects;
              batch->failure = failure;
              batch->over = true;
            })) {}

  nb::object peers;
  int rank;
  int size;
  nb::dlpack::device device;
  std::shared_ptr<outcome> latest = std::make_shared<outcome>();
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
  static transport_features features(const group& /*g*/) {
    return {.matches_tags = true, .any_thread = true};
  }

  static void start(group& g, const batch& b) {
    using namespace hmoe_torch;
    const nb::gil_scoped_acquire gil;
    g.latest->over = false;
    g.peers.attr("start")(lend_messages(b.sends, cpu), lend_messages(b.receives, cpu), b.tag, g.finish);
  }

  static bool test(group& g) {
    if (!g.latest->over) return false;
    if (!g.latest->failure.empty()) throw error(errc::backend, g.latest->failure, 0, g.latest->suspects);
    return true;
  }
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
