// Defines a communicator's calls: checks their arguments, and runs the exchanges.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <hmoe/detail/all_to_all/calibration.hpp>
#include <hmoe/detail/all_to_all/engine.hpp>
#include <hmoe/detail/all_to_all/ragged.hpp>
#include <hmoe/detail/comm/callers_memory.hpp>
#include <hmoe/detail/comm/failed_outputs.hpp>
#include <hmoe/detail/core/check.hpp>
#include <hmoe/detail/core/host_pointer.hpp>

namespace hmoe::detail {

template <class Backend>
struct exchange_engine<Backend>::parts {
  static_assert(exchange_backend<Backend>, "for a cuda_executor, include <hmoe/cuda.cuh>");

  parts(std::shared_ptr<Backend> backend, std::unique_ptr<any_transport> world,
        const exchange_options& options)
      : ranks(std::move(backend), std::move(world), options, {{"what to construct", "a communicator"}}),
        dense(ranks, options, 0),
        ragged(ranks, dense),
        views(ranks.peers(), Backend::host_can_read) {}
  ~parts() { ranks.io().drain(); }

  template <class Body>
  void collective(const call& which, matrix_view<std::byte> output, const Body& body) {
    Backend& on = ranks.backend();
    try {
      // Otherwise the call that fails is the one that throws.
      if constexpr (Backend::asynchronous) {
        if (output.columns > 0) return collective_or_nan(ranks, on, which, {.rows = output}, nullptr, body);
      }
      ranks.collective(on, which, body);
    } catch (const error&) {
      // The collective gates send from the executor's scratch space.
      const in_flight_work& left = *ranks.peers().in_flight();
      if (left.late_messages) {
        on.scratch().abandon_if([&](const memory_block& block) {
          const std::span<const std::byte> memory(block.data(), block.bytes());
          return left.message_can_reach(memory) ? ranks.memory()->deferral_for(memory) : std::nullopt;
        });
      }
      throw;
    }
  }

  /// Calls `exchange(source)`, where `source` holds the `bytes` at `send`, so that no peer takes the memory
  /// of a rank that has given up for its data. `most_bytes` is the largest `bytes` of all ranks.
  template <class Exchange>
  void send_safely(const std::byte* send, std::int64_t bytes, std::int64_t most_bytes,
                   const Exchange& exchange) {
    if (!views.exposed()) return exchange(send);
    if (!views.cheaper_to_copy(most_bytes)) return views.between_agreements([&] { exchange(send); });
    scratch_frame frame(ranks.scratch());
    std::byte* const copy = frame.take<std::byte>(bytes, "a copy of a small all-to-all").data;
    ranks.backend().copy(copy, send, bytes);
    exchange(copy);
  }

  /// As above, for `send` in blocks of equal size.
  template <class Exchange>
  void send_blocks(const any_view& send, std::int64_t block_bytes, const Exchange& exchange) {
    const matrix_view<std::byte> all = send.bytes();
    if (block_bytes == 0 || !dense.sends_messages(block_bytes)) return exchange(all.data);
    send_safely(all.data, all.columns, all.columns, exchange);
  }

  void check_pair(const any_view& send, const any_view& receive, std::int64_t receive_size) const {
    check_vector(ranks.backend(), "send", send, send.columns);
    check_vector(ranks.backend(), "receive", receive, receive_size);
    check_apart("send", send, "receive", receive);
  }

  void check_counts(std::int64_t elements, std::span<const std::int64_t> send_counts,
                    std::span<std::int64_t> receive_counts) const {
    require(std::ssize(send_counts) == ranks.size() && std::ssize(receive_counts) == ranks.size(),
            "send_counts and receive_counts have ", send_counts.size(), " and ", receive_counts.size(),
            " entries; each needs ", ranks.size(), ".");
    require(is_host_pointer(send_counts.data()) && is_host_pointer(receive_counts.data()),
            "send_counts and receive_counts must be in host memory.");
    for (int peer = 0; peer < ranks.size(); ++peer) {
      require(0 <= send_counts[peer] && send_counts[peer] <= elements, "send_counts[", peer, "] is ",
              send_counts[peer], ", but send has ", elements, " elements left.");
      elements -= send_counts[peer];
    }
  }

  /// `refusal` is this rank's own on entry, and then the views are not read. On return it is the error to
  /// throw.
  void exchange_ragged(const any_view& send, std::span<const std::int64_t> send_counts,
                       const any_view& receive, std::span<std::int64_t> receive_counts,
                       std::optional<error>& refusal) {
    const std::int64_t element_bytes = receive.element_bytes;
    const auto outgoing = ragged.outgoing();
    std::int64_t total = refusal ? -1 : 0;
    for (int peer = 0; peer < ranks.size() && !refusal; ++peer) total += send_counts[peer] * element_bytes;
    for (int peer = 0; peer < ranks.size(); ++peer)
      outgoing[peer] = {refusal ? 0 : send_counts[peer] * element_bytes, total};
    const auto incoming = ragged.exchange_sizes();
    if (std::ranges::any_of(incoming, [](const auto& block) { return block.source_total < 0; })) {
      refusal = try_together(ranks.peers(), [&] {
        if (refusal) throw error(*refusal);
      });
      return;
    }

    std::int64_t arriving = 0;
    std::int64_t most_sent = 0;
    for (const auto& block : incoming) {
      arriving += block.bytes;
      most_sent = std::max(most_sent, block.source_total);
    }
    scratch_frame frame(ranks.scratch());
    std::byte* target = receive.bytes().data;
    if (arriving > receive.bytes().columns) {
      refusal.emplace(errc::overflow,
                      text("receive has ", receive.columns, " elements, but ", arriving / element_bytes,
                           " were sent to rank ", ranks.rank(), "."));
      target =
          frame.take<std::byte>(arriving, "arrivals that do not fit").data;  // the peers still need this rank
    }
    send_safely(send.bytes().data, total, most_sent,
                [&](const std::byte* source) { ragged.exchange_payload(ranks.backend(), source, target); });
    for (int peer = 0; peer < ranks.size() && !refusal; ++peer)
      receive_counts[peer] = incoming[peer].bytes / element_bytes;
  }

  rank_context<Backend> ranks;
  dense_exchange<Backend> dense;
  ragged_exchange<Backend> ragged;
  callers_memory views;
};

template <class Backend>
exchange_engine<Backend>::exchange_engine(std::shared_ptr<Backend> backend,
                                          std::unique_ptr<any_transport> world,
                                          const exchange_options& options)
    : parts_(std::make_unique<parts>(std::move(backend), std::move(world), options)) {}

template <class Backend>
exchange_engine<Backend>::~exchange_engine() = default;

template <class Backend>
void exchange_engine<Backend>::all_to_all(const any_view& send, const any_view& receive) {
  parts_->ranks.peers().counting_refusal([&] {
    Backend& on = parts_->ranks.backend();
    parts_->check_pair(send, receive, send.columns);
    require(send.columns % size() == 0, "send has ", send.columns, " elements, which is not ", size(),
            " equal blocks.");
    const std::int64_t bytes = send.bytes().columns / size();
    parts_->ranks.check_capture(on, "all_to_all", parts_->dense.sends_messages(bytes));
    parts_->collective({.what = operation::all_to_all,
                        .bytes = bytes,
                        .form = static_cast<std::uint64_t>(send.element_bytes)},
                       receive.bytes(), [&] {
                         parts_->send_blocks(send, bytes, [&](const std::byte* source) {
                           parts_->dense.all_to_all(on, source, receive.bytes().data, bytes);
                         });
                       });
  });
}

template <class Backend>
void exchange_engine<Backend>::all_to_all_v(const any_view& send, std::span<const std::int64_t> send_counts,
                                            const any_view& receive, std::span<std::int64_t> receive_counts) {
  require(!parts_->ranks.backend().capturing(),
          "all_to_all_v cannot be captured in a graph: its sizes go through the host.");
  std::optional<error> refusal;
  try {
    parts_->check_pair(send, receive, receive.columns);
    parts_->check_counts(send.columns, send_counts, receive_counts);
  } catch (const error& failure) {
    refusal = failure;
  }
  parts_->collective(
      {.what = operation::all_to_all_v, .form = static_cast<std::uint64_t>(send.element_bytes)},
      refusal ? matrix_view<std::byte>{} : receive.bytes(),
      [&] { parts_->exchange_ragged(send, send_counts, receive, receive_counts, refusal); });
  if (refusal) throw error(*refusal);
}

template <class Backend>
void exchange_engine<Backend>::all_gather(const any_view& mine, const any_view& all) {
  parts_->ranks.peers().counting_refusal([&] {
    require_in_range("the size of mine", mine.columns, 0, limits::bytes / size());
    parts_->check_pair(mine, all, mine.columns * size());
    const std::int64_t bytes = mine.bytes().columns;
    Backend& on = parts_->ranks.backend();
    parts_->ranks.check_capture(on, "all_gather", parts_->dense.sends_messages(bytes));
    parts_->collective({.what = operation::all_gather,
                        .bytes = bytes,
                        .form = static_cast<std::uint64_t>(mine.element_bytes)},
                       all.bytes(), [&] {
                         parts_->send_blocks(mine, bytes, [&](const std::byte* source) {
                           parts_->dense.all_gather(on, source, all.bytes().data, bytes);
                         });
                       });
  });
}

template <class Backend>
void exchange_engine<Backend>::barrier() {
  Backend& on = parts_->ranks.backend();
  parts_->collective({.what = operation::barrier}, {}, [&] {
    scratch_frame frame(parts_->ranks.scratch());
    std::byte* const tokens = frame.take<std::byte>(2 * std::int64_t{size()}).data;
    on.zero(tokens, size());
    parts_->dense.all_to_all(on, tokens, tokens + size(), 1);
    parts_->ranks.wait_for_stream(on);
  });
}

template <class Backend>
void exchange_engine<Backend>::count_refusal() {
  parts_->ranks.peers().count_refusal();
}

template <class Backend>
void exchange_engine<Backend>::synchronize() {
  parts_->ranks.peers().join();
  parts_->ranks.check_usable();
  parts_->ranks.wait_for_stream(parts_->ranks.backend());
}

template <class Backend>
link_costs exchange_engine<Backend>::calibrate() {
  dense_exchange<Backend>& dense = parts_->dense;
  parts_->collective({.what = operation::calibrate}, {},
                     [&] { dense.set_costs(calibration<Backend>(parts_->ranks).measure(dense.costs())); });
  return dense.costs();
}

template <class Backend>
int exchange_engine<Backend>::rank() const {
  return parts_->ranks.rank();
}

template <class Backend>
int exchange_engine<Backend>::size() const {
  return parts_->ranks.size();
}

template <class Backend>
const topology& exchange_engine<Backend>::nodes() const {
  return parts_->ranks.nodes();
}

template <class Backend>
const std::string& exchange_engine<Backend>::why_no_windows() const {
  return parts_->ranks.why_no_windows();
}

template <class Backend>
std::vector<peer_counters> exchange_engine<Backend>::counters() const {
  return parts_->ranks.counters();
}

}  // namespace hmoe::detail
