// One tagged message under UCX, and the way to take its memory back.
//
// UCX cannot cancel a send, or a receive that has begun. So it is not shown a batch's memory at all: a
// generic datatype copies between that memory and UCX's own buffers, as its eager protocol would anyway.
#pragma once

#include <ucp/api/ucp.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <list>
#include <memory>
#include <new>
#include <string>
#include <vector>

namespace hmoe::detail {

/// From the lowest bit: the call, the sender, the transport among those that share a worker, and the kind.
struct ucx_tags {
  enum kind : ucp_tag_t { data, notice, greeting, filler };

  static constexpr int call_bits = 26;
  static constexpr int sender_bits = 16;
  static constexpr int transport_bits = 20;
  static constexpr int transport_shift = call_bits + sender_bits;
  static constexpr int kind_shift = transport_shift + transport_bits;
  static constexpr ucp_tag_t all_bits = ~ucp_tag_t{0};
  static constexpr ucp_tag_t transport_mask = ((ucp_tag_t{1} << transport_bits) - 1) << transport_shift;

  /// A transport's bits are never 0, which is for the tags of none.
  static ucp_tag_t of_transport(std::uint64_t key) {
    return (key % ((ucp_tag_t{1} << transport_bits) - 1) + 1) << transport_shift;
  }
  static ucp_tag_t of(kind what, ucp_tag_t transport = 0) { return what << kind_shift | transport; }
  static ucp_tag_t of_data(ucp_tag_t transport, int sender, std::uint64_t call) {
    return of(data, transport) | static_cast<ucp_tag_t>(sender) << call_bits |
           call % (ucp_tag_t{1} << call_bits);
  }
};

struct ucx_message {
  /// nvcc 13.0 crashes on a vector of `std::max_align_t` itself.
  struct aligned_bytes {
    std::max_align_t unused;
  };

  int peer = 0;
  ucp_tag_t tag = 0;
  bool receives = false;
  std::byte* data = nullptr;  // null for a receive whose bytes are dropped
  std::size_t bytes = 0;
  std::size_t received = 0;
  ucs_status_t status = UCS_INPROGRESS;
  std::string own;                   // the bytes, unless they are a batch's
  std::shared_ptr<const void> held;  // until it has ended
  /// UCX's request lies here, so that one which never ends is no leak from its pools.
  std::vector<aligned_bytes> request_room;

  bool ended() const { return status != UCS_INPROGRESS; }
  void* request() { return request_room.data() + request_room.size(); }

  void use_own_bytes() {
    data = reinterpret_cast<std::byte*>(own.data());
    bytes = own.size();
  }

  /// For a message of the copying datatype. A send goes on from a copy, so a late peer gets the right bytes.
  /// Gives false if there is no memory for that.
  bool withdraw() try {
    if (receives) {
      data = nullptr;
    } else {
      own.assign(reinterpret_cast<const char*>(data), bytes);
      use_own_bytes();
    }
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }

  /// The copying datatype, whose buffer is the message itself.
  static const ucp_generic_dt_ops_t& copying() {
    static const ucp_generic_dt_ops_t steps{
        .start_pack = [](void*, const void* self, std::size_t) { return const_cast<void*>(self); },
        .start_unpack = [](void*, void* self, std::size_t) { return self; },
        .packed_size = [](void* self) { return static_cast<ucx_message*>(self)->bytes; },
        .pack =
            [](void* state, std::size_t offset, void* to, std::size_t room) {
              const auto& self = *static_cast<ucx_message*>(state);
              const std::size_t length = self.bytes - offset < room ? self.bytes - offset : room;
              std::memcpy(to, self.data + offset, length);
              return length;
            },
        .unpack =
            [](void* state, std::size_t offset, const void* from, std::size_t length) {
              const auto& self = *static_cast<ucx_message*>(state);
              if (offset + length > self.bytes) return UCS_ERR_MESSAGE_TRUNCATED;
              if (self.data != nullptr) std::memcpy(self.data + offset, from, length);
              return UCS_OK;
            },
        .finish = [](void*) {}};
    return steps;
  }
};

/// UCX points at them, so they are spliced from list to list and never moved.
using ucx_messages = std::list<ucx_message>;

}  // namespace hmoe::detail
