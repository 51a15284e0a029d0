// Follows every rank's tokens through a plan that is not run.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include <hmoe/detail/all_to_all/traffic_meter.hpp>
#include <hmoe/detail/dispatch/counting.hpp>
#include <hmoe/dispatch/reports.hpp>

namespace hmoe::detail {

class routing_simulation {
  using ids_view = matrix_view<const std::int32_t>;
  using rows_by_link = std::map<std::pair<int, int>, std::int64_t>;

 public:
  routing_simulation(const dispatcher_options& options, element_type type,
                     std::span<const ids_view> ids_of_rank, const placement& where)
      : options_(options),
        type_(type),
        nodes_(options.exchange.topology),
        shape_(options, type, nodes_, 0, options.exchange.windows),
        paths_(nodes_, shape_.choice.algorithm, shape_.windows),
        words_(slot_map::most_words(where.experts(), std::ssize(where.slots()), where.ranks())),
        map_(slot_map::write(where, nodes_, std::ssize(where.slots()), words_.data(), words_.data())),
        rank_rows_(nodes_.ranks()) {
    std::vector<std::int32_t> demand;
    for (int source = 0; source < nodes_.ranks(); ++source) {
      const std::vector<std::int32_t> counts = count_experts(ids_of_rank[source]);
      for (std::int32_t i = 0; i < map_.replicated_count; ++i) demand.push_back(counts[map_.replicated[i]]);
    }
    for (int source = 0; source < nodes_.ranks(); ++source)
      follow_source(source, ids_of_rank[source], demand);
    if (!shape_.exact()) pad_messages();
  }

  /// `coded_bytes`, unless 0, are those of a row that returns between nodes.
  layer_traffic traffic_for(std::int64_t row_bytes, std::int64_t coded_bytes) const {
    traffic_meter plan(options_.exchange);
    traffic_meter out(options_.exchange);
    traffic_meter back(options_.exchange);
    const std::int64_t returning_bytes = options_.hidden * size_of(shape_.returning_type(type_));
    for (const std::int64_t bytes : {map_.replicated_count * std::int64_t{sizeof(std::int32_t)},
                                     shape_.block().bytes(), shape_.block().bytes()}) {
      plan.all_to_all(bytes, shape_.inbox.largest_count_block_bytes());
    }
    for (int set = 0; set < shape_.sets; ++set) {
      for (int hop = 0; hop < shape_.hops(); ++hop) {
        for (const auto& [ends, rows] : sent_[set][hop]) {
          plan.message(ends.first, ends.second,
                       rows * shape_.choices_per_item(set, hop + 1) * std::int64_t{sizeof(choice_record)});
          if (set == merged_paths) out.message(ends.first, ends.second, rows * row_bytes);
          const bool coded = coded_bytes != 0 && !paths_.in_one_node(ends.first, ends.second);
          if (set == shape_.sets - 1)
            back.message(ends.second, ends.first, rows * (coded ? coded_bytes : returning_bytes));
        }
      }
    }
    for (const auto& [ends, rows] : delivered_) {
      out.through_window(ends.first, ends.second, rows * row_bytes);
      back.through_window(ends.second, ends.first, rows * shape_.inbox.token_bytes);
    }
    return {shape_.choice, plan.total(), out.total(), back.total(), rank_rows_};
  }

 private:
  std::vector<std::int32_t> count_experts(ids_view ids) const {
    std::vector<std::int32_t> counts(options_.experts);
    for (std::int64_t token = 0; token < ids.rows; ++token) {
      for (const std::int32_t id : std::span(ids.row(token), ids.columns)) {
        if (id != no_expert) ++counts[id];
      }
    }
    return counts;
  }

  void follow_source(int source, ids_view ids, std::vector<std::int32_t> demand) {
    std::vector<std::int32_t> room(map_.slots);
    std::vector<std::int32_t> share(map_.slots);
    for (std::int32_t i = 0; i < map_.replicated_count; ++i)
      spread_over_replicas{map_, source, demand.data(), room.data(), share.data()}(i);
    std::vector<std::int32_t> seen(options_.experts);
    // By set, hop and receiver: the token of the latest merged row.
    std::vector<std::int64_t> last_token(std::int64_t{most_path_sets} * most_stages * nodes_.ranks(), -1);
    for (std::int64_t token = 0; token < ids.rows; ++token) {
      for (const std::int32_t id : std::span(ids.row(token), ids.columns)) {
        if (id == no_expert) continue;
        const int owner = map_.slot_rank[find_slot(map_, share.data(), id, seen[id]++).slot];
        int at = source;
        for (int hop = 0; paths_.next(hop, at, owner) != no_rank; ++hop) {
          const int next = paths_.next(hop, at, owner);
          for (int set = 0; set < shape_.sets; ++set) {
            std::int64_t& last = last_token[shape_.set_hop_of(set, hop) * nodes_.ranks() + next];
            if (!merges(shape_.merging_of(set), paths_.in_one_node(at, owner)) ||
                std::exchange(last, token) != token)
              ++sent_[set][hop][{at, next}];
          }
          at = next;
        }
        ++delivered_[{at, owner}];
        ++rank_rows_[owner];
      }
    }
  }

  void pad_messages() {
    for (int rank = 0; rank < nodes_.ranks(); ++rank) {
      const dispatch_shape shape(options_, type_, nodes_, rank, shape_.windows);
      for (int set = 0; set < shape.sets; ++set) {
        for (int hop = 0; hop < shape.hops(); ++hop) {
          for (int peer = 0; peer < nodes_.ranks(); ++peer) {
            if (const std::int32_t rows = shape.bounds[set][hop].sent[peer])
              sent_[set][hop][{rank, peer}] = rows;
          }
        }
      }
    }
  }

  const dispatcher_options& options_;
  element_type type_;
  const topology& nodes_;
  dispatch_shape shape_;
  token_paths paths_;
  std::vector<std::int32_t> words_;
  slot_map map_;
  std::vector<std::int64_t> rank_rows_;
  std::array<std::array<rows_by_link, most_stages>, most_path_sets> sent_;
  rows_by_link delivered_;
};

}  // namespace hmoe::detail
