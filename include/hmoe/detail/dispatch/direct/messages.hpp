// The messages of the direct paths.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include <hmoe/detail/dispatch/coded_messages.hpp>
#include <hmoe/detail/dispatch/direct/buffers.hpp>

namespace hmoe::detail {

/// By packet that a GPU has received for its whole node.
struct publish_packet {
  region_table regions;
  region_range landed;
  region_range published;
  const std::int32_t* halted;
  std::int64_t most_bytes;
  bool sizes_in_headers;

  HMOE_HOST_DEVICE block_copy operator()(std::int64_t index) const {
    if (is_set(halted)) return {};
    const auto i = static_cast<std::int32_t>(index);
    const std::byte* const packet = regions.start(landed.first + i);
    const std::int64_t said = reinterpret_cast<const message_header*>(packet)->bytes;
    return {regions.start(published.first + i), packet,
            sizes_in_headers ? smaller(said, most_bytes) : most_bytes};
  }
};

/// One call's messages.
template <class Backend>
class direct_messages {
 public:
  direct_messages(rank_context<Backend>& ranks, Backend& on, const direct_buffers<Backend>& memory,
                  bool exact, const message_rows& results = {})
      : context_(ranks),
        on_(on),
        memory_(memory),
        routes_(memory.routes),
        exact_(exact),
        results_(results),
        // A relay's second hop must carry its own word that the first one arrived whole. Coded results are
        // not received where their headers are read.
        tags_in_headers_(ranks.io().can_capture() && !routes_.relays_send &&
                         results.between_nodes == row_format::none),
        open_sizes_(exact && ranks.peers().features().short_receives && !ranks.io().can_capture()) {}

  /// The steps around a hop, which tag and check its headers if the transport is on a stream.
  auto open(const packet_hop& hop) const { return context_.io().open_batch(headers(hop, hop.sent)); }
  auto close(const packet_hop& hop) const { return context_.io().close_batch(headers(hop, hop.received)); }

  /// A plan's first packets, whose sizes only their senders know. It goes between `open` and `close`.
  void send_first_packets(const packet_layout& layout) {
    const std::int64_t most = layout.bytes(routes_.room);
    for (const packet_hop& hop : routes_.outward) {
      if (hop.empty()) continue;
      if (!exact_)
        exchange(hop, tags_in_headers_, [&](int /*packet*/) { return most; });
      else if (open_sizes_)
        exchange_open(hop, most);
      else
        exchange_headers_then_rest(hop, most);
    }
    publish(most, true);
  }

  /// Once the plan's counts are on the host.
  void count_first_packets(const direct_plan& plan, const packet_layout& layout) {
    if (!open_sizes_) return;
    for (const packet_hop& hop : routes_.outward) {
      for (const packet_message& message : hop.receives)
        context_.peers().count_received(message.peer, layout.bytes(plan.host.items[message.packet]));
    }
  }

  /// Other rows along the same plan.
  void send_packets(const direct_plan& plan, const packet_layout& layout) {
    const auto bytes_of = [&](int packet) {
      return layout.bytes(exact_ ? plan.host.items[packet] : routes_.room);
    };
    for (const packet_hop& hop : routes_.outward) exchange(hop, false, bytes_of);
    std::int64_t most = 0;
    for (const packet_message& message : routes_.outward[with_source].receives)
      most = std::max(most, bytes_of(message.packet));
    publish(most, false);
  }

  /// It goes between `open` and `close`.
  void send_results(const direct_plan& plan, direct_hop hop) {
    exchange(routes_.back[hop], tags_in_headers_ && hop == with_source, [&](int packet) {
      std::int64_t rows = plan.tokens * memory_.most.results_per_item();
      if (plan.path != dispatch_path::shared)
        rows = exact_ ? plan.host.back_rows[packet] : routes_.room * memory_.most.results_per_item();
      return packet_header_bytes + rows * results_.row_bytes();
    });
    // Every rank must sum the same values.
    if (hop == with_source && plan.path == dispatch_path::shared &&
        results_.between_nodes != row_format::none) {
      coded_messages(context_, on_, results_)
          .round_in_place(memory_.message(routes_.node_sums),
                          packet_header_bytes + plan.tokens * results_.row_bytes());
    }
  }

 private:
  header_list headers(const packet_hop& hop, region_range messages) const {
    return tags_in_headers_ && !hop.empty() ? memory_.headers(messages) : header_list{};
  }

  /// `sent(i)` and `received(i)` give the size of each of the hop's messages, of which `skipped` bytes have
  /// gone.
  template <class Sent, class Received>
  message_list& list(const packet_hop& hop, std::int64_t skipped, const Sent& sent,
                     const Received& received) {
    message_list& messages = context_.messages();
    for (std::int32_t i = 0; i < hop.sent.count; ++i)
      messages.send(hop.sends[i].peer, memory_.message(hop.sent.first + i) + skipped, sent(i) - skipped);
    for (std::int32_t i = 0; i < hop.received.count; ++i) {
      messages.receive(hop.receives[i].peer, memory_.message(hop.received.first + i) + skipped,
                       received(i) - skipped);
    }
    return messages;
  }

  template <class BytesOf>
  void exchange(const packet_hop& hop, bool tags_in_headers, const BytesOf& bytes_of) {
    message_list& messages = list(
        hop, 0, [&](int i) { return bytes_of(hop.sends[i].packet); },
        [&](int i) { return bytes_of(hop.receives[i].packet); });
    messages.tags_in_headers = tags_in_headers;
    exchange_results(context_, on_, messages, results_);
  }

  void exchange_open(const packet_hop& hop, std::int64_t most) {
    fetch_headers(hop.sent);
    context_.wait_for_stream(on_);
    list(
        hop, 0, [&](int i) { return header(hop.sent.first + i).bytes; }, [&](int /*i*/) { return most; })
        .open_sizes = true;
    context_.exchange(on_);
  }

  /// The rest leaves once the headers have come, with no reply in between.
  void exchange_headers_then_rest(const packet_hop& hop, std::int64_t most) {
    exchange(hop, tags_in_headers_, [](int /*packet*/) { return packet_header_bytes; });
    fetch_headers(hop.sent);
    fetch_headers(hop.received);
    context_.wait_for_stream(on_);
    for (std::int32_t i = 0; i < hop.received.count; ++i) {
      const message_header said = header(hop.received.first + i);
      if (said.tag == context_.peers().current().tag() && said.bytes <= most) continue;
      // The step knows whether the peer is in another call, or has given up.
      run(on_, close(hop));
      context_.wait_for_stream(on_);
      context_.peers().give_up(stop_reason::mismatch, {hop.receives[i].peer}, context_.peers().current());
    }
    list(
        hop, packet_header_bytes, [&](int i) { return header(hop.sent.first + i).bytes; },
        [&](int i) { return header(hop.received.first + i).bytes; })
        .tags_in_headers = tags_in_headers_;
    context_.exchange(on_);
  }

  void fetch_headers(region_range messages) {
    for (std::int32_t region = messages.first; region < messages.first + messages.count; ++region)
      on_.copy(memory_.read_back() + region * packet_header_bytes, memory_.message(region),
               sizeof(message_header));
  }
  message_header header(std::int32_t region) const {
    message_header fetched{};
    std::memcpy(&fetched, memory_.read_back() + region * packet_header_bytes, sizeof fetched);
    return fetched;
  }

  void publish(std::int64_t most_bytes, bool sizes_in_headers) {
    if (routes_.landed.count == 0) return;
    copy_blocks(on_, routes_.landed.count, most_bytes,
                publish_packet{memory_.before_barrier(), routes_.landed, routes_.published, context_.halted(),
                               most_bytes, sizes_in_headers});
  }

  rank_context<Backend>& context_;
  Backend& on_;
  const direct_buffers<Backend>& memory_;
  const direct_routes& routes_;
  bool exact_;
  message_rows results_;
  bool tags_in_headers_;
  bool open_sizes_;
};

}  // namespace hmoe::detail
