// Sends and receives one hop's packets.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include <hmoe/detail/dispatch/move/coded_results.hpp>
#include <hmoe/detail/dispatch/move/hop_areas.hpp>

namespace hmoe::detail {

/// By peer: for the host to read.
struct fetch_header {
  header_list from;
  message_header* to;

  HMOE_HOST_DEVICE void operator()(std::int64_t peer) const {
    if (peer != from.own) to[peer] = from[peer];
  }
};

/// Where the host learns the sizes of a hop's messages.
enum class message_sizes : std::uint8_t {
  counts,   // the plan's
  padded,   // each is as long as its room
  headers,  // only their senders know
};

template <class Backend>
class hop_messages {
 public:
  hop_messages(const hop_areas<Backend>& areas, Backend& on, message_sizes sizes,
               const result_coding& coding = {}, const row_coder<Backend>* coder = nullptr)
      : areas_(areas),
        context_(areas.parts().ranks),
        on_(on),
        sizes_(sizes),
        coding_(coding),
        coded_bytes_(coding.format == row_format::none || areas.peers().carries_totals ||
                             areas.peers().in_node
                         ? 0
                         : coded_row_bytes(coding.format, coding.width)),
        coder_(coder),
        tags_in_headers_(areas.by_messages() && prefix() > 0 && context_.io().can_capture()) {}

  /// The steps around `exchange`, which tag and check the headers if the transport is on a stream.
  auto open() const {
    return context_.io().open_batch(tags_in_headers_ ? headers(access::writing) : header_list{});
  }
  auto close() const {
    return context_.io().close_batch(tags_in_headers_ ? headers(access::reading) : header_list{});
  }

  /// Of a row in a message to another node.
  std::int64_t network_stride() const { return coded_bytes_ != 0 ? coded_bytes_ : areas_.form().stride(); }

  void exchange() {
    const bool open = sizes_ == message_sizes::headers;
    const bool at_once =
        !open || (context_.peers().features().short_receives && !context_.io().can_capture());
    if (open && at_once) fetch(access::writing);
    if (!at_once) move_headers();
    if (coded_bytes_ != 0) recode(access::writing);
    move(at_once ? 0 : packet_header_bytes, open && at_once);
    if (open && at_once) {
      fetch(access::reading);
      for_each_peer(access::reading, [&](std::int32_t peer, int rank) {
        context_.peers().count_received(rank, bytes(access::reading, peer));
      });
    }
    if (coded_bytes_ != 0) recode(access::reading);
  }

 private:
  std::int64_t prefix() const { return areas_.form().prefix_bytes; }
  bool is_coded(access use, std::int32_t peer) const {
    return coded_bytes_ != 0 &&
           context_.nodes().node_of(areas_.peers(use)[peer].rank) != areas_.parts().routes.roles.node;
  }
  std::int64_t stride(access use, std::int32_t peer) const {
    return is_coded(use, peer) ? coded_bytes_ : areas_.form().stride();
  }

  header_list headers(access use) const {
    const row_places all = areas_.headers(use);
    return {all.base, all.gap, static_cast<std::int32_t>(areas_.peers(use).size()), areas_.own(use)};
  }
  message_header* fetched(access use) const {
    return reinterpret_cast<message_header*>(areas_.parts().ledger.read_back()) +
           (use == access::writing ? 0 : areas_.parts().routes.most_peers);
  }
  template <class... Uses>
  void fetch(Uses... use) {
    run(on_, few(headers(use).count, fetch_header{headers(use), fetched(use)})...);
    context_.wait_for_stream(on_);
  }

  std::int64_t padded_rows(access use, std::int32_t peer) const {
    const packet_rows room = areas_.plan().layout.padded(areas_.index(), areas_.peers(use)[peer]);
    return areas_.form().back ? room.results : room.items;
  }
  /// The ranks of a shared batch do not yet know that their rows are alike, so its room is for the longest.
  std::int64_t padded_bytes(access use, std::int32_t peer) const {
    const bool shared = areas_.plan().layout.planner == planner_kind::shared;
    return prefix() +
           padded_rows(use, peer) * (shared ? areas_.parts().shape.window_row_bytes : stride(use, peer));
  }
  std::int64_t bytes(access use, std::int32_t peer) const {
    if (sizes_ == message_sizes::padded) return padded_bytes(use, peer);
    if (sizes_ == message_sizes::headers)
      return std::clamp(fetched(use)[peer].bytes, prefix(), padded_bytes(use, peer));
    return prefix() + areas_.host_counts(use).count(peer) * stride(use, peer);
  }
  std::byte* start(const row_places& all, access use, std::int32_t peer) const {
    return all.row({peer, areas_.layout().spaced ? 0 : areas_.host_counts(use)[peer]});
  }

  /// Calls `visit(peer, rank)` for the others. Each rank sends to the next ones and receives from the
  /// previous ones, so that they do not all start on one link.
  template <class Visit>
  void for_each_peer(access use, const Visit& visit) const {
    const std::vector<hop_peer>& peers = areas_.peers(use);
    const auto count = static_cast<std::int32_t>(peers.size());
    const std::int32_t own = std::max(areas_.own(use), 0);
    for (std::int32_t turn = 0; turn < count; ++turn) {
      const std::int32_t peer = (use == access::writing ? own + turn : own + count - turn) % count;
      if (peer != areas_.own(use)) visit(peer, peers[peer].rank);
    }
  }

  /// `size(use, peer)` gives where each message ends.
  template <class Size>
  void move(std::int64_t skipped, bool open_sizes, const Size& size) {
    message_list& messages = context_.messages();
    const row_places sent = areas_.headers(access::writing);
    const row_places received = areas_.headers(access::reading);
    for_each_peer(access::writing, [&](std::int32_t peer, int rank) {
      messages.send(rank, start(sent, access::writing, peer) + skipped,
                    size(access::writing, peer) - skipped);
    });
    for_each_peer(access::reading, [&](std::int32_t peer, int rank) {
      messages.receive(rank, start(received, access::reading, peer) + skipped,
                       size(access::reading, peer) - skipped);
    });
    messages.open_sizes = open_sizes;
    messages.tags_in_headers = tags_in_headers_;
    context_.exchange(on_);
  }
  void move(std::int64_t skipped, bool open_sizes) {
    move(skipped, open_sizes, [&](access use, std::int32_t peer) {
      return open_sizes && use == access::reading ? padded_bytes(use, peer) : bytes(use, peer);
    });
  }

  /// The rest leaves once these have come, with no reply in between.
  void move_headers() {
    move(0, false, [](access /*use*/, std::int32_t /*peer*/) { return packet_header_bytes; });
    fetch(access::writing, access::reading);
    for_each_peer(access::reading, [&](std::int32_t peer, int rank) {
      const message_header said = fetched(access::reading)[peer];
      if (said.tag == context_.peers().tag() && said.bytes == bytes(access::reading, peer)) return;
      // The step knows whether the peer is in another call, or has given up.
      run(on_, close());
      context_.wait_for_stream(on_);
      context_.peers().give_up(stop_reason::mismatch, {rank}, context_.peers().current());
    });
  }

  /// Where all peers get one packet, so does its sender, since every rank must sum the same values.
  void recode(access use) {
    const auto coder = use == access::writing ? coder_->encode : coder_->decode;
    const auto change = [&](access side, std::int32_t peer) {
      const std::int64_t rows =
          std::min((bytes(side, peer) - prefix()) / coded_bytes_, padded_rows(side, peer));
      if (rows > 0) coder(context_, on_, coding_, start(areas_.rows(side), side, peer), rows);
    };
    for_each_peer(use, [&](std::int32_t peer, int /*rank*/) {
      if (is_coded(use, peer) && (use == access::reading || !areas_.peers().spreads)) change(use, peer);
    });
    if (areas_.peers().spreads && !areas_.peers(use).empty())
      change(access::writing, areas_.own(access::writing) == 0 ? 1 : 0);
  }

  const hop_areas<Backend>& areas_;
  rank_context<Backend>& context_;
  Backend& on_;
  message_sizes sizes_;
  result_coding coding_;
  std::int64_t coded_bytes_;
  const row_coder<Backend>* coder_;
  bool tags_in_headers_;
};

}  // namespace hmoe::detail
