// Follows every rank's tokens through a direct call that is not run.
#pragma once

#include <cstdint>
#include <set>
#include <span>
#include <vector>

#include <hmoe/detail/all_to_all/traffic_meter.hpp>
#include <hmoe/detail/dispatch/direct/replica_rule.hpp>
#include <hmoe/detail/dispatch/direct/route_builder.hpp>
#include <hmoe/dispatch/reports.hpp>

namespace hmoe::detail {

class direct_simulation {
  using ids_view = matrix_view<const std::int32_t>;

 public:
  direct_simulation(const dispatcher_options& options, element_type type, dispatch_path path,
                    const placement& where, std::int64_t row_bytes)
      : nodes_(options.exchange.topology),
        shape_(options, type, nodes_, 0, options.exchange.windows),
        shared_(path == dispatch_path::shared),
        by_choice_(options.summation == summation::by_choice),
        layout_(options.top_k, row_bytes),
        result_bytes_(options.hidden * size_of(direct_result_type(by_choice_, type))),
        words_(slot_map::most_words(where.experts(), std::ssize(where.slots()), where.ranks())),
        map_(slot_map::write(where, nodes_, std::ssize(where.slots()), words_.data(), words_.data())),
        out_(options.exchange),
        back_(options.exchange),
        rank_rows_(nodes_.ranks()) {
    for (int rank = 0; rank < nodes_.ranks(); ++rank) {
      route_builder builder(shape_, nodes_, rank,
                            {type, options.max_tokens, options.exchange.windows, false});
      routes_.push_back(shared_ ? std::move(builder).for_shared_tokens()
                                : std::move(builder).for_own_tokens());
    }
  }

  /// The ids have been checked. `coded_bytes`, unless 0, are those of a row that returns between nodes.
  layer_traffic traffic_for(std::span<const ids_view> ids_of_rank, std::int64_t coded_bytes) && {
    for (int source = 0; source < (shared_ ? 1 : nodes_.ranks()); ++source)
      follow(source, ids_of_rank[source]);
    for (int rank = 0; rank < nodes_.ranks(); ++rank) {
      for (const direct_hop hop : {with_source, with_relay}) {
        for (const packet_message& message : routes_[rank].outward[hop].sends)
          out_.message(rank, message.peer, layout_.bytes(contents(rank, message.packet).items));
        for (const packet_message& message : routes_[rank].back[hop].sends) {
          const bool coded = coded_bytes != 0 && nodes_.node_of(message.peer) != nodes_.node_of(rank);
          back_.message(rank, message.peer,
                        packet_header_bytes +
                            contents(rank, message.packet).results * (coded ? coded_bytes : result_bytes_));
        }
      }
    }
    const bool rail =
        shape_.options.exchange.algorithm != algorithm::flat && cluster_shape(nodes_).has_hierarchy();
    return {{rail ? algorithm::rail : algorithm::flat,
             "the direct paths take rail wherever it can help, unless asked for flat"},
            {},
            out_.total(),
            back_.total(),
            rank_rows_};
  }

 private:
  struct packet_contents {
    std::int64_t items = 0;
    std::int64_t results = 0;
  };

  packet_contents whole(std::int64_t tokens) const {
    return {tokens, tokens * (by_choice_ ? shape_.top_k() : 1)};
  }

  packet_contents contents(int rank, int packet) const {
    if (shared_) return packets_.front().front();
    if (!shape_.exact()) return whole(shape_.options.max_tokens);
    if (packet < nodes_.ranks()) return packets_[rank][packet];
    const int source = packet - nodes_.ranks();
    return packets_[source][routes_[source].destinations[rank].group];
  }

  void follow(int source, ids_view ids) {
    std::vector<packet_contents>& packets = packets_.emplace_back(shared_ ? 1 : routes_[source].groups.count);
    for (std::int32_t token = 0; token < ids.rows; ++token) {
      std::set<int> owners;
      std::set<int> groups;
      for (const std::int32_t id : std::span(ids.row(token), ids.columns)) {
        if (id == no_expert) continue;
        const int owner = map_.slot_rank[nearest_replica(map_, id, shared_ ? every_rank : source, token)];
        const int group = routes_[source].destinations[owner].group;
        const bool new_owner = owners.insert(owner).second;
        const bool new_group = groups.insert(group).second;
        ++rank_rows_[owner];
        packets[group].items += new_group ? 1 : 0;
        packets[group].results += new_group || by_choice_ ? 1 : 0;
        if (routes_[owner].windows) pass_through_windows(source, owner, new_owner);
      }
    }
    if (shared_) packets.front() = whole(ids.rows);
  }

  void pass_through_windows(int source, int owner, bool new_owner) {
    const std::int64_t returned = new_owner || by_choice_ ? result_bytes_ : 0;
    const std::span<const int> neighbours = nodes_.ranks_of(nodes_.node_of(owner));
    if (shared_) {
      for (const int reader : neighbours) back_.through_window(owner, reader, returned);
      return;
    }
    const int window = routes_[owner].regions[routes_[owner].sources[source].packet].window;
    if (window == region_place::no_window) return;
    out_.through_window(neighbours[window], owner, new_owner ? layout_.item_bytes : 0);
    back_.through_window(owner, neighbours[window], returned);
  }

  const topology& nodes_;
  dispatch_shape shape_;
  bool shared_;
  bool by_choice_;
  packet_layout layout_;
  std::int64_t result_bytes_;
  std::vector<std::int32_t> words_;
  slot_map map_;
  traffic_meter out_;
  traffic_meter back_;
  std::vector<std::int64_t> rank_rows_;
  std::vector<direct_routes> routes_;                  // by rank
  std::vector<std::vector<packet_contents>> packets_;  // by source and group
};

}  // namespace hmoe::detail
