// Follows every rank's tokens through a step that is not run.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include <hmoe/detail/all_to_all/traffic_meter.hpp>
#include <hmoe/detail/core/serial_steps.hpp>
#include <hmoe/detail/dispatch/memory/needs.hpp>
#include <hmoe/detail/dispatch/plan/carried/shared_planner.hpp>
#include <hmoe/detail/dispatch/plan/counted/levelling.hpp>
#include <hmoe/detail/dispatch/plan/counted/load_sums.hpp>
#include <hmoe/dispatch/reports.hpp>

namespace hmoe::detail {

class step_simulation {
  using ids_view = matrix_view<const std::int32_t>;
  using records = std::vector<choice_record>;

 public:
  /// The arguments have been checked.
  step_simulation(const dispatcher_options& options, element_type type, std::span<const ids_view> ids,
                  const placement& where, const traffic_options& query)
      : shape_(options, type, options.exchange.topology.ranks()),
        nodes_(options.exchange.topology),
        query_(query),
        windows_(options.exchange.windows && nodes_.nodes() < nodes_.ranks()),
        most_tokens_(query.max_tokens != 0 && !shape_.exact() ? query.max_tokens : options.max_tokens),
        out_bytes_(query.format == row_format::none ? options.hidden * size_of(type)
                                                    : coded_row_bytes(query.format, options.hidden)),
        token_bytes_(options.hidden * size_of(type)),
        sum_bytes_(options.hidden * size_of(shape_.returning_type(type))),
        coded_sum_bytes_(query.combine_format == row_format::none
                             ? 0
                             : coded_row_bytes(query.combine_format, options.hidden)),
        slots_(slot_tables(nullptr, options.experts, shape_.slots, shape_.ranks).bytes()),
        plan_(options.exchange),
        out_(options.exchange),
        back_(options.exchange) {
    const slot_tables tables(slots_.data(), options.experts, shape_.slots, shape_.ranks);
    map_ = tables.write(where, nodes_, tables);
    for (int rank = 0; rank < shape_.ranks; ++rank) {
      routes_.emplace_back(nodes_, options.exchange.algorithm, rank);
      choices_.push_back(
          {choice_ids::of(ids[query.path == dispatch_path::shared ? 0 : rank], nullptr, options.experts)});
    }
  }

  layer_traffic run() && {
    if (query_.path == dispatch_path::shared && shape_.ranks > 1)
      share();
    else if (query_.path == dispatch_path::planned || shape_.ranks == 1 || !carry())
      count();
    return {routes_.front().choice, plan_.total(), out_.total(), back_.total(), rank_rows_, largest_memory()};
  }

 private:
  room_bounds bounds(int rank) const { return {shape_, routes_[rank], query_.on_gpus}; }

  void start(planner_kind planner) {
    links_ = {};
    layouts_.clear();
    rank_rows_.assign(shape_.ranks, 0);
    slot_rows_.assign(shape_.all_slots(), 0);
    for (int rank = 0; rank < shape_.ranks; ++rank)
      layouts_.push_back(bounds(rank).layout(query_.path, planner, windows_, most_tokens_));
  }

  template <class Pick>
  records records_of(int source, const Pick& pick) const {
    records all;
    for (std::int64_t i = 0; i < choices_[source].size(); ++i)
      all.push_back(record_of(choices_[source], i, pick));
    return all;
  }

  void arrive(const choice_record& choice, bool has_row) {
    ++rank_rows_[choice.owner];
    if (has_row) ++slot_rows_[choice.owner * shape_.slots + choice.slot];
  }

  void follow(int source, const records& all) {
    // By hop and receiver, and then by owner.
    std::vector<std::int64_t> last_token(std::int64_t{most_stages + 1} * shape_.ranks, -1);
    for (std::int64_t i = 0; i < std::ssize(all); ++i) {
      if (!all[i].has_owner()) continue;
      const auto is_new = [&](int index, int rank) {
        return std::exchange(last_token[index * shape_.ranks + rank], i / shape_.k) != i / shape_.k;
      };
      arrive(all[i], query_.path != dispatch_path::tokens || is_new(most_stages, all[i].owner));
      for (int index = 0, from = source; index < routes_[source].hops(); ++index) {
        const int to = routes_[source].own_tokens.hops[index].holder[all[i].owner];
        const bool is_first = is_new(index, to);
        const bool straight = index == layouts_[source].hop_count;
        packet_rows& rows = links_[index][{std::exchange(from, to), to}];
        rows.items += is_first || straight ? 1 : 0;
        rows.results += is_first || straight || shape_.by_choice() ? 1 : 0;
      }
    }
  }

  /// Calls `visit(hop, from, to, rows, by_messages)` for each packet, with its padding.
  template <class Visit>
  void for_each_packet(const Visit& visit) {
    for (int rank = 0; rank < shape_.ranks; ++rank) {
      const plan_layout& layout = layouts_[rank];
      for (int index = 0; index < std::ssize(layout.way->hops); ++index) {
        const bool by_messages = index < layout.hop_count && layout.hops[index].kind == hop_kind::messages;
        for (const hop_peer& peer : layout.way->hops[index].downstream) {
          const auto found = links_[index].find({rank, peer.rank});
          const packet_rows live = found == links_[index].end() ? packet_rows{} : found->second;
          visit(index, rank, peer.rank, by_messages && !shape_.exact() ? layout.padded(index, peer) : live,
                by_messages);
        }
      }
    }
  }

  static void add(traffic_meter& meter, bool by_messages, int from, int to, std::int64_t bytes) {
    by_messages ? meter.message(from, to, bytes) : meter.through_window(from, to, bytes);
  }

  void bring_back(std::int64_t header_bytes) {
    for_each_packet([&](int index, int from, int to, const packet_rows& rows, bool by_messages) {
      const plan_layout& layout = layouts_[from];
      std::int64_t row_bytes =
          index == layout.hop_count ? token_bytes_ : std::max(sum_bytes_, coded_sum_bytes_);
      if (coded_sum_bytes_ != 0 && nodes_.node_of(from) != nodes_.node_of(to) &&
          !layout.way->hops[index].carries_totals)
        row_bytes = coded_sum_bytes_;
      if (by_messages && !shape_.exact() && layout.planner == planner_kind::shared)
        row_bytes = shape_.window_row_bytes;
      add(back_, by_messages, to, from, (by_messages ? header_bytes : 0) + rows.results * row_bytes);
    });
  }

  bool fits(int source, const records& all) const {
    const source_room& room = layouts_[source].room;
    std::vector<std::int64_t> by_rank(shape_.ranks);
    std::vector<std::int64_t> by_node(nodes_.nodes());
    bool so_far = choices_[source].tokens <= room.tokens;
    for (const choice_record& choice : all) {
      if (!choice.has_owner()) continue;
      const int node = nodes_.node_of(choice.owner);
      if (limits_each_rank(layouts_[source], map_.replica_count > 0))
        so_far &= room.fits(choices_[source].tokens, ++by_rank[choice.owner], 1);
      if (routes_[source].hops() > 1)
        so_far &= room.fits(choices_[source].tokens, ++by_node[node], std::ssize(nodes_.ranks_of(node)));
    }
    return so_far;
  }

  /// Gives whether every source fits. If not, the trip counts as part of the plan.
  bool carry() {
    start(planner_kind::carried);
    bool all_fit = true;
    for (int source = 0; source < shape_.ranks; ++source) {
      const records all = records_of(source, nearest_replica{map_, source});
      const bool own_fits = fits(source, all);
      if (own_fits) follow(source, all);
      all_fit &= own_fits;
    }
    const std::int64_t stride =
        packet_form{.record_bytes = shape_.record_bytes, .row_bytes = out_bytes_}.stride();
    for_each_packet([&](int index, int from, int to, const packet_rows& rows, bool by_messages) {
      const std::int64_t prefix =
          by_messages ? first_prefix_bytes(shape_, layouts_[from].way->hops[index].most_blocks) : 0;
      add(all_fit ? out_ : plan_, by_messages, from, to, prefix + rows.items * stride);
    });
    if (all_fit) bring_back(packet_header_bytes);
    return all_fit;
  }

  void count() {
    start(planner_kind::counted);
    const std::int32_t cells = map_.replica_count == 0 ? 0 : load_cell::of(map_, map_.replica_count);
    std::vector<std::int32_t> totals(cells);
    std::vector<std::vector<std::int32_t>> before;
    std::vector<std::vector<std::int32_t>> ordinals;
    for (int source = 0; source < shape_.ranks; ++source) {
      before.push_back(totals);
      std::vector<std::int32_t> own(cells);
      run_serially(rank_keys(cells == 0 ? 0 : choices_[source].size(), cells,
                             load_cell{choices_[source], {map_, source}},
                             ordinals.emplace_back(choices_[source].size()).data(), own.data()));
      std::ranges::transform(totals, own, totals.begin(), saturating_add{});
    }
    std::vector<std::int32_t> rank_loads(2 * shape_.ranks + 1);
    std::vector<std::int32_t> quotas(map_.replica_count);
    const replica_loads loads{map_, totals.data(), rank_loads.data(), quotas.data()};
    if (serial_backend here; cells > 0) level_replicas(here, loads);
    for (int source = 0; source < shape_.ranks; ++source)
      follow(source,
             records_of(source, levelled_replica{
                                    {map_, source}, loads, before[source].data(), ordinals[source].data()}));

    add_counts(cells * std::int64_t{sizeof(std::int32_t)});
    for_each_packet([&](int index, int from, int to, const packet_rows& rows, bool by_messages) {
      if (index < layouts_[from].hop_count)
        add(plan_, by_messages, from, to, rows.items * shape_.record_bytes);
      add(out_, by_messages, from, to, rows.items * out_bytes_);
    });
    bring_back(0);
  }

  void add_counts(std::int64_t load_bytes) {
    const std::int64_t block_bytes = count_block{shape_.slots, layouts_.front().hop_count}.bytes();
    for (const std::int64_t bytes : {nodes_.nodes() == 1 ? load_bytes : 0, block_bytes, block_bytes}) {
      if (bytes > 0) plan_.all_to_all(bytes, largest_count_bytes(shape_));
    }
    for (int rank = 0; rank < shape_.ranks && nodes_.nodes() > 1; ++rank) {
      sum_round{0, shape_.ranks, rank}.for_each_up_to_here([&](const sum_round& round) {
        round.list_messages([&](int peer) { plan_.message(rank, peer, load_bytes); },
                            [](int /*peer*/, int /*group*/) {});
      });
    }
  }

  void share() {
    start(planner_kind::shared);
    const records all = records_of(0, nearest_replica{map_, every_rank});
    for (const choice_record& choice : all) {
      if (choice.has_owner()) arrive(choice, true);
    }
    std::vector<std::int32_t> local_index(shape_.ranks);
    for (int rank = 0; rank < shape_.ranks; ++rank) local_index[rank] = nodes_.local_index(rank);
    const std::int64_t at_once = std::max<std::int64_t>(layouts_.front().room.tokens, 1);
    for (int rank = 0; rank < shape_.ranks; ++rank) {
      const shared_rows rows{routes_[rank].roles, map_.node_of, local_index.data(), shape_.results_per_item(),
                             0};
      for (int index = 0; index < rows.roles.hop_count; ++index) {
        const hop& way = routes_[rank].shared_tokens.hops[index];
        std::vector<std::int32_t> reach(way.upstream.size());
        for (std::int64_t i = 0; i < std::ssize(all); ++i) {
          const auto token = static_cast<std::int32_t>(i / shape_.k % at_once);
          if (rows.giver(index + 1, token, all[i].owner) == no_peer) continue;
          std::int32_t& end = reach[rows.roles.taker(rows.roles.hops[index], token)];
          end = std::max(end, rows.row(index, token, static_cast<std::int32_t>(i % shape_.k), 0) + 1);
        }
        for (std::size_t peer = 0; peer < reach.size(); ++peer)
          links_[index][{way.upstream[peer].rank, rank}] = {0, reach[way.spreads ? 0 : peer]};
      }
    }
    for (std::int64_t first = 0; first == 0 || first < choices_.front().tokens; first += at_once)
      bring_back(packet_header_bytes);
  }

  room needed_by(int rank) const {
    plan_layout layout = layouts_[rank];
    std::int64_t rows = 0;
    for (const std::int64_t count :
         std::span(slot_rows_).subspan(std::int64_t{rank} * shape_.slots, shape_.slots))
      rows += round_up(count, query_.path == dispatch_path::tokens ? 1 : shape_.options.row_alignment);
    for (int index = 0; index < layout.hop_count && layout.planner == planner_kind::counted && shape_.exact();
         ++index) {
      const auto total = [&](const std::vector<hop_peer>& peers, bool sent) {
        packet_rows sum;
        for (const hop_peer& peer : peers) {
          const auto found =
              links_[index].find(sent ? std::pair(rank, peer.rank) : std::pair(peer.rank, rank));
          if (found != links_[index].end())
            sum = {sum.items + found->second.items, sum.results + found->second.results};
        }
        return sum;
      };
      layout.hops[index].sent = total(layout.way->hops[index].downstream, true);
      layout.hops[index].arrived = total(layout.way->hops[index].upstream, false);
    }
    return room::for_plan(layout, choices_[rank].tokens, std::min(rows, shape_.inbox_rows));
  }

  step_memory largest_memory() const {
    std::vector<room_request> all;
    for (int rank = 0; rank < shape_.ranks; ++rank) {
      room held = bounds(rank).at_first(windows_);
      if (query_.path != dispatch_path::planned && shape_.ranks > 1)
        held = held.with(bounds(rank).for_decoding(query_.path, windows_));
      all.push_back({held, needed_by(rank), bounds(rank).at_most(windows_)});
    }
    const bool together = layouts_.front().planner == planner_kind::counted;
    const bool grows =
        std::ranges::any_of(all, [](const room_request& one) { return !one.held.holds(one.needed); });
    const room usual = together ? room_request::usual_of(all) : room{};
    step_memory largest;
    for (int rank = 0; rank < shape_.ranks; ++rank) {
      const room_request& one = all[rank];
      room rows = one.held;
      // Without counting, a rank grows alone, and only what is in no window.
      const room alone =
          query_.path == dispatch_path::shared
              ? room{{one.needed[room::tokens], one.needed[room::items], 0, one.needed[room::inbox]}}
              : room::for_level(0, one.needed[room::inbox], false);
      if (grows && together) rows = one.ample(usual);
      if (!together && !rows.holds(alone)) rows = room_request{rows, alone, one.most}.ample({});
      const step_memory own = bytes_of(shape_, routes_[rank], rows, windows_);
      if (own.total() > largest.total()) largest = own;
    }
    return largest;
  }

  dispatch_shape shape_;
  const topology& nodes_;
  const traffic_options& query_;
  bool windows_;
  std::int64_t most_tokens_;
  std::int64_t out_bytes_;
  std::int64_t token_bytes_;
  std::int64_t sum_bytes_;
  std::int64_t coded_sum_bytes_;
  std::vector<std::byte> slots_;
  slot_map map_;
  std::vector<rank_routes> routes_;
  std::vector<plan_input> choices_;
  traffic_meter plan_;
  traffic_meter out_;
  traffic_meter back_;
  // Of the latest planner.
  std::vector<plan_layout> layouts_;
  std::array<std::map<std::pair<int, int>, packet_rows>, most_hops>
      links_;  // by the upstream rank, and the downstream one
  std::vector<std::int64_t> rank_rows_;
  std::vector<std::int64_t> slot_rows_;
};

}  // namespace hmoe::detail
