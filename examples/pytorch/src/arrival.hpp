// Plans, inboxes and split calls as Python holds them, without their element types.
#pragma once

#include <nanobind/stl/vector.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include <hmoe/hmoe.hpp>

#include "coded_rows.hpp"
#include "memory.hpp"

namespace hmoe_torch {

/// Something of hmoe's that Python owns, and the memory resource that must outlive it.
template <class T>
struct owned {
  owned(std::shared_ptr<torch_memory> resource, T given)
      : memory(std::move(resource)), value(std::move(given)) {}
  owned(const owned&) = default;
  owned& operator=(const owned&) = delete;
  /// Letting go may wait for a split call's thread, which needs the GIL to send and to allocate.
  ~owned() {
    const nb::gil_scoped_release others_may_run;
    value = T{};
  }

  std::shared_ptr<torch_memory> memory;
  T value;
};

inline std::vector<std::int32_t> listed(std::span<const std::int32_t> values) {
  return {values.begin(), values.end()};
}

/// `Device` only gives each module a class of its own.
template <class Device>
struct plan : owned<hmoe::plan> {
  nb::dlpack::device device;

  std::int64_t tokens() const { return value.tokens(); }
  std::int64_t inbox_rows() const { return value.inbox_rows(); }
  std::vector<std::int32_t> host_offsets() const { return listed(value.host_offsets()); }
  std::vector<std::int32_t> host_counts() const { return listed(value.host_counts()); }
  nb::object offsets() const { return lend(value.offsets(), device, keep<owned>(*this)); }
  nb::object counts() const { return lend(value.counts(), device, keep<owned>(*this)); }
};

/// Gives Python a view of some type, which keeps an owner alive.
using lender = std::function<nb::object(nb::dlpack::device, nb::handle)>;

template <class View>
lender lender_of(View view) {
  return [view](nb::dlpack::device device, nb::handle owner) { return lend(view, device, owner); };
}

/// What any dispatch delivers. Making one needs no GIL.
struct arrival {
  arrival() = default;

  template <class Inbox>
  explicit arrival(const Inbox& got)
      : made(got.plan()), inbox(std::make_shared<Inbox>(got)), weights(lender_of(got.weights())) {
    if constexpr (std::is_same_v<decltype(got.rows().data), std::byte*>) {
      rows = lender_of(got.coded());
    } else {
      rows = lender_of(got.rows());
    }
    if constexpr (requires { got.slots(); }) slots = lender_of(got.slots());
  }

  hmoe::plan made;
  std::shared_ptr<void> inbox;  // null after a combine
  lender weights;
  lender rows;
  lender slots;  // of `dispatch_tokens` alone
};

/// Waits for a split call.
using ending = std::function<arrival()>;

template <class Pending>
ending ending_of(Pending begun) {
  return [call = std::make_shared<Pending>(std::move(begun))] {
    if constexpr (std::is_void_v<decltype(call->wait())>) {
      call->wait();
      return arrival();
    } else {
      return arrival(call->wait());
    }
  };
}

template <class Device>
struct pending : owned<ending> {};

}  // namespace hmoe_torch
