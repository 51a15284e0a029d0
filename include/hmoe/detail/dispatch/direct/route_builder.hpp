// Works out a rank's routes on the direct paths. It is a pure function of the options and the nodes.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include <hmoe/detail/dispatch/direct/routes.hpp>

namespace hmoe::detail {

class route_builder {
 public:
  struct terms {
    element_type type;
    std::int64_t room;
    bool windows;
    bool lands_apart;
  };

  route_builder(const dispatch_shape& shape, const topology& nodes, int rank, const terms& given)
      : nodes_(nodes),
        rank_(rank),
        neighbours_(nodes.ranks_of(nodes.node_of(rank))),
        by_choice_(shape.options.summation == summation::by_choice),
        rail_(shape.options.exchange.algorithm != algorithm::flat),
        lands_apart_(given.lands_apart),
        verdict_bytes_(aligned(std::ssize(neighbours_), packet_header_bytes)) {
    made_.room = given.room;
    made_.back_row_bytes = std::max(
        shape.inbox.row_bytes, shape.options.hidden * size_of(direct_result_type(by_choice_, given.type)));
    made_.windows = given.windows && neighbours_.size() > 1;
    made_.relays_send = !given.windows && cluster_shape(nodes).has_hierarchy();
    packet_bytes_ = aligned(given.room, packet_layout(shape.top_k(), shape.inbox.row_bytes).item_bytes);
    results_bytes_ = aligned(given.room * (by_choice_ ? shape.top_k() : 1), made_.back_row_bytes);
    made_.half_bytes = verdict_bytes_;
  }

  direct_routes for_own_tokens() && {
    made_.relays_send = made_.relays_send && rail_;
    std::vector<int> relayed(neighbours_.size());
    for (int source = 0; source < nodes_.ranks(); ++source) route_source(source, relayed);
    route_destinations();
    made_.landed = add_regions(landed_);
    made_.published = add_regions(published_);
    made_.sums_for_neighbours = neighbours_.size() > 1 && (made_.windows || made_.relays_send);
    made_.sums_for_messages = !made_.back[with_source].sends.empty();
    return finish();
  }

  /// Nothing goes out. Each rank sums its node's results, and then the nodes' sums, so all get the same bits.
  direct_routes for_shared_tokens() && {
    std::vector<region_place> results;
    for (const int neighbour : neighbours_) {
      results.push_back(made_.windows ? in_window(neighbour, 0, results_bytes_) : private_results());
    }
    const region_place own = results[nodes_.local_index(rank_)];
    const std::int32_t first = add_regions(results).first;
    made_.sources = {{.results = add_region(own), .neighbours_results = first}};
    for (const int neighbour : neighbours_) {
      if (made_.windows || neighbour == rank_) continue;
      made_.back[with_relay].sends.push_back({neighbour, 0, own});
      made_.back[with_relay].receives.push_back({neighbour, 0, results[nodes_.local_index(neighbour)]});
    }
    made_.sums_for_neighbours = true;
    made_.sums_for_messages = nodes_.nodes() > 1;
    const std::int32_t first_node = made_.sums_for_messages ? route_node_sums() : 0;
    for (int rank = 0; rank < nodes_.ranks(); ++rank) {
      const int index = nodes_.local_index(rank);
      made_.destinations.push_back(
          {0, made_.sums_for_messages ? first_node + nodes_.node_of(rank) : first + index, index,
           is_neighbour(rank)});
    }
    return finish();
  }

 private:
  static std::int64_t aligned(std::int64_t rows, std::int64_t row_bytes) {
    return round_up(packet_header_bytes + bounded_product(rows, row_bytes), block_alignment);
  }
  static std::int64_t add_bytes(std::int64_t a, std::int64_t b) { return std::min(a + b, limits::bytes + 1); }

  bool is_neighbour(int rank) const { return nodes_.node_of(rank) == nodes_.node_of(rank_); }
  int relay(int source, int destination) const {
    return next_holder(nodes_, algorithm::rail, 0, source, destination);
  }

  // No call has rows going both ways, so the two directions use the same memory.
  region_place private_packet() {
    return {.offset = std::exchange(packets_end_, add_bytes(packets_end_, packet_bytes_))};
  }
  region_place private_results() {
    return {.offset = std::exchange(results_end_, add_bytes(results_end_, results_bytes_))};
  }
  region_place in_window(int owner, std::int64_t index, std::int64_t bytes) {
    const std::int64_t offset = add_bytes(verdict_bytes_, bounded_product(index, bytes));
    made_.half_bytes = std::max(made_.half_bytes, add_bytes(offset, bytes));
    return {nodes_.local_index(owner), offset};
  }
  /// For the holder's `packet`-th packet. With `by_choice` no two ranks return the same row, so they share
  /// one.
  region_place results_in_window(int holder, std::int64_t packet, int writer) {
    const std::int64_t writers = by_choice_ ? 1 : std::ssize(neighbours_);
    // Every neighbour must find the same size of a half.
    in_window(holder, (packet + 1) * writers - 1, results_bytes_);
    return in_window(holder, packet * writers + nodes_.local_index(writer) % writers, results_bytes_);
  }

  region_range add_regions(const std::vector<region_place>& places) {
    const auto first = static_cast<std::int32_t>(made_.regions.size());
    made_.regions.insert(made_.regions.end(), places.begin(), places.end());
    return {first, static_cast<std::int32_t>(places.size())};
  }
  std::int32_t add_region(region_place place) { return add_regions({place}).first; }

  /// `relayed` counts each neighbour's packets from other nodes. They follow its own in its window.
  void route_source(int source, std::vector<int>& relayed) {
    const bool near = is_neighbour(source);
    const bool through_window = made_.windows && (near || rail_);
    int holder = rank_;
    if (near ? made_.windows : rail_) holder = near ? source : relay(source, rank_);
    const int index = near ? 0 : ++relayed[nodes_.local_index(holder)];
    const int id = nodes_.ranks() + source;
    const region_place packet = through_window ? in_window(holder, index, packet_bytes_) : private_packet();
    source_route& route = made_.sources.emplace_back();
    route.packet = add_region(packet);
    if (holder != rank_) {
      route.held_by = source_route::holder::neighbour;
      const region_place results =
          made_.windows ? results_in_window(holder, index, rank_) : private_results();
      route.results = add_region(results);
      if (made_.windows) return;
      made_.outward[with_relay].receives.push_back({holder, id, packet});
      made_.back[with_relay].sends.push_back({holder, id, results});
      return;
    }
    if (source != rank_) {
      route.held_by = source_route::holder::self;
      const region_place results = private_results();
      route.results = add_region(results);
      const bool lands = through_window && lands_apart_;
      if (lands) landed_.push_back(private_packet());
      if (lands) published_.push_back(packet);
      made_.outward[with_source].receives.push_back({source, id, lands ? landed_.back() : packet});
      made_.back[with_source].sends.push_back({source, id, results});
    }
    if (near ? made_.windows : rail_) route.neighbours_results = route_neighbours(id, index, packet);
  }

  /// For a packet that this rank holds for its whole node.
  std::int32_t route_neighbours(int id, int index, region_place packet) {
    std::vector<region_place> results(neighbours_.size());
    for (const int neighbour : neighbours_) {
      region_place& place = results[nodes_.local_index(neighbour)];
      if (made_.windows) {
        place = results_in_window(rank_, index, neighbour);
      } else if (neighbour != rank_) {
        place = private_results();
        made_.outward[with_relay].sends.push_back({neighbour, id, packet});
        made_.back[with_relay].receives.push_back({neighbour, id, place});
      }
    }
    return add_regions(results).first;
  }

  void route_destinations() {
    const source_route own = made_.sources[rank_];
    std::vector<region_place> packets{made_.regions[own.packet]};
    std::vector<destination_route> by_receiver(nodes_.ranks());
    for (int rank = 0; rank < nodes_.ranks(); ++rank) {
      const bool near = is_neighbour(rank);
      int receiver = rank;
      if (near ? made_.windows : rail_) receiver = near ? rank_ : relay(rank_, rank);
      destination_route& group = by_receiver[receiver];
      if (receiver != rank_ && group.group == 0) {
        const region_place results = private_results();
        group = {static_cast<std::int32_t>(packets.size()), add_region(results)};
        packets.push_back(private_packet());
        made_.outward[with_source].sends.push_back({receiver, group.group, packets.back()});
        made_.back[with_source].receives.push_back({receiver, group.group, results});
      }
      const int index = nodes_.local_index(rank);
      made_.destinations.push_back(
          {group.group, receiver == rank_ ? own.neighbours_results + index : group.results, index, near});
    }
    made_.groups = add_regions(packets);
  }

  /// Gives the first of a region for each node.
  std::int32_t route_node_sums() {
    std::vector<region_place> sums(nodes_.nodes());
    for (region_place& place : sums) place = private_results();
    const int own = nodes_.node_of(rank_);
    for (int rank = 0; rank < nodes_.ranks(); ++rank) {
      if (is_neighbour(rank)) continue;
      if (relay(rank, rank_) == rank_) made_.back[with_source].sends.push_back({rank, 0, sums[own]});
      if (relay(rank_, rank) == rank)
        made_.back[with_source].receives.push_back({rank, 0, sums[nodes_.node_of(rank)]});
    }
    const std::int32_t first = add_regions(sums).first;
    made_.node_sums = first + own;
    return first;
  }

  /// Each rank starts with the next one, so that they do not all start on one link.
  region_range add_messages(std::vector<packet_message>& messages) {
    std::ranges::stable_sort(messages, {}, [&](const packet_message& message) {
      return (message.peer + nodes_.ranks() - rank_) % nodes_.ranks();
    });
    std::vector<region_place> places;
    places.reserve(messages.size());
    for (const packet_message& message : messages) places.push_back(message.place);
    return add_regions(places);
  }

  direct_routes finish() {
    for (std::array<packet_hop, 2>* const hops : {&made_.outward, &made_.back}) {
      for (packet_hop& hop : *hops) {
        hop.sent = add_messages(hop.sends);
        hop.received = add_messages(hop.receives);
      }
    }
    made_.verdicts_told = made_.back[with_relay].sent;
    made_.verdicts_heard = made_.back[with_relay].received;
    if (made_.windows) {
      const int self = nodes_.local_index(rank_);
      std::vector<region_place> told;
      std::vector<region_place> heard;
      for (int index = 0; index < std::ssize(neighbours_); ++index) {
        if (index == self) continue;
        told.push_back({index, self * packet_header_bytes});
        heard.push_back({self, index * packet_header_bytes});
      }
      made_.verdicts_told = add_regions(told);
      made_.verdicts_heard = add_regions(heard);
    }
    made_.private_bytes = std::max(packets_end_, results_end_);
    return std::move(made_);
  }

  const topology& nodes_;
  int rank_;
  std::span<const int> neighbours_;
  bool by_choice_;
  bool rail_;
  bool lands_apart_;
  std::int64_t verdict_bytes_;
  std::int64_t packet_bytes_ = 0;
  std::int64_t results_bytes_ = 0;
  std::int64_t packets_end_ = 0;
  std::int64_t results_end_ = 0;
  std::vector<region_place> landed_;
  std::vector<region_place> published_;
  direct_routes made_;
};

}  // namespace hmoe::detail
