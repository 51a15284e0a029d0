// The barrier among the ranks of a node, through their windows.
//
// Each rank writes its call's tag and an offset into a mailbox in every neighbour's window, then the
// barrier's number with release order; it leaves once it has acquired that number from them all. Barriers are
// numbered in the executor's memory, so a replayed graph counts on. A neighbour is at most one barrier ahead,
// so two mailboxes for each are enough.
#pragma once

#include <cstddef>
#include <cstdint>

#include <hmoe/core/config.hpp>
#include <hmoe/detail/comm/call.hpp>
#include <hmoe/detail/core/atomics.hpp>

namespace hmoe::detail {

inline constexpr std::size_t cache_line_bytes = 64;

struct alignas(cache_line_bytes) mailbox {
  std::uint64_t number;
  std::uint64_t tag;
  std::int64_t offset;
};

/// Neighbours are named by local index.
struct node_barrier {
  int neighbours;
  int self;
  std::byte* const* mailboxes;  // each neighbour's [2][neighbours] mailboxes
  std::uint64_t* entered;  // how many barriers so far; one copy per neighbour, so that threads share nothing
  std::uint64_t tag;
  std::int64_t offset;        // where in this rank's window the call's data is
  std::byte* const* windows;  // each neighbour's window
  std::byte** places;         // receives each window plus its owner's offset

  static constexpr std::int64_t mailbox_bytes(int neighbours) {
    return std::int64_t{2} * neighbours * sizeof(mailbox);
  }

  HMOE_HOST_DEVICE mailbox& box(int owner, int writer, std::uint64_t number) const {
    return reinterpret_cast<mailbox*>(mailboxes[owner])[(number % 2) * neighbours + writer];
  }

  HMOE_HOST_DEVICE void write(mailbox& theirs, std::uint64_t number) const {
    theirs.tag = tag;
    theirs.offset = offset;
    store_release(&theirs.number, number);
  }

  HMOE_HOST_DEVICE void post(int neighbour) const {
    const std::uint64_t number = ++entered[neighbour];
    write(box(neighbour, self, number), number);
  }

  /// After giving up on a neighbour. It may yet read rows that this rank no longer keeps still, so it must
  /// not find the barrier complete.
  HMOE_HOST_DEVICE void withdraw(int neighbour) const {
    store_release(&box(neighbour, self, entered[neighbour]).number, 0);
  }

  HMOE_HOST_DEVICE bool arrived(int neighbour) const {
    return load_acquire(&box(self, neighbour, entered[neighbour]).number) == entered[neighbour];
  }

  /// Returns whether the neighbour, which has arrived, is in the same call.
  HMOE_HOST_DEVICE bool read_arrival(int neighbour) const {
    const mailbox& mine = box(self, neighbour, entered[neighbour]);
    places[neighbour] = windows[neighbour] + mine.offset;
    return mine.tag == tag;
  }
};

}  // namespace hmoe::detail
