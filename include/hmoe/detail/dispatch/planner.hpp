// Makes plans: counts, agrees on every row's place, and builds the addresses of each hop.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <optional>
#include <span>
#include <tuple>

#include <hmoe/detail/all_to_all/dense.hpp>
#include <hmoe/detail/dispatch/address_tables.hpp>
#include <hmoe/detail/dispatch/buffers.hpp>
#include <hmoe/detail/dispatch/hop_messages.hpp>
#include <hmoe/detail/dispatch/plan_errors.hpp>

namespace hmoe::detail {

/// What lasts from one plan to the next, in the executor's memory. With no base it only measures.
struct planner_state {
  plan_notes* notes;
  choice_tally* tally;
  std::int64_t* rows_received;
  std::uint64_t* placement_fingerprint;
  std::int32_t* slot_words;
  std::int64_t bytes;

  planner_state(std::byte* base, const dispatch_shape& shape) {
    array_layout memory(base);
    notes = memory.take<plan_notes>(1);
    tally = memory.take<choice_tally>(1);
    rows_received = memory.take<std::int64_t>(shape.ranks);
    placement_fingerprint = memory.take<std::uint64_t>(1);
    slot_words = reinterpret_cast<std::int32_t*>(memory.take<std::byte>(slot_bytes(shape)));
    bytes = memory.used();
  }

  static std::int64_t slot_bytes(const dispatch_shape& shape) {
    return slot_map::most_words(shape.options.experts, shape.all_slots(), shape.ranks) *
           std::int64_t{sizeof(std::int32_t)};
  }
};

template <class Backend>
class planner {
 public:
  planner(rank_context<Backend>& ranks, const dispatch_shape& bounds, dense_exchange<Backend>& dense,
          const buffers<Backend>& memory)
      : context_(ranks),
        dense_(dense),
        buffers_(memory),
        placement_(placement::even(shape().options.experts, shape().ranks)),
        slot_words_(ranks.host_memory(), planner_state::slot_bytes(shape()), "the placement"),
        errors_(ranks, bounds),
        state_block_(ranks.memory(), planner_state(nullptr, shape()).bytes, "the placement and the counters"),
        state_(state_block_.data(), shape()) {
    Backend& on = ranks.backend();
    on.zero(state_block_.data(), state_block_.bytes());
    run(on, each(1, fill_with<plan_notes>{state_.notes, {}}));
    load_placement();
    ranks.wait_for_stream(on);
  }

  const planner_state& state() const { return state_; }
  const placement& current_placement() const { return placement_; }

  const slot_map& map() const { return map_; }
  plan_errors<Backend>& errors() { return errors_; }

  /// The stream must be idle.
  void use(const placement& where) {
    placement_ = where;
    load_placement();
  }

  bool sends_messages() const {
    return shape().hops() > 0 ||
           dense_.sends_messages(std::max(shape().block().bytes(), map_.replicated_count * word_bytes));
  }

  /// Fills in what the host knows of any plan before it is made.
  void start(plan_base& made, const plan_input& choices) const {
    made.owner = context_.peers().current().object;
    made.number = context_.peers().current().number;
    made.tokens = choices.tokens;
    made.top_k = choices.k;
    made.experts.assign(placement_.experts_of(context_.rank()).begin(),
                        placement_.experts_of(context_.rank()).end());
    made.counts_on_host = shape().exact() || Backend::host_can_read;
  }

  /// A graph that is being captured must notice when it is replayed with another placement.
  plan_input with_placement_check(Backend& on, plan_input choices) const {
    if (!shape().exact() && on.capturing()) {
      choices.current_placement = state_.placement_fingerprint;
      choices.captured_placement = placement_fingerprint_;
    }
    return choices;
  }

  plan_finisher finisher(const plan_input& choices, plan_verdict* verdict, bool counted) const {
    return {choices, state_.notes, verdict, shape().exact() ? nullptr : errors_.status(),
            counted ? state_.tally : nullptr};
  }

  /// The body of the collective call. `refusal` is this rank's own, on entry; on return it is the error to
  /// throw. Gives false, on all ranks, if the buffers must grow; the plan is then made `again`.
  bool make(plan_storage& made, plan_input choices, std::optional<error>& refusal, bool again) {
    Backend& on = context_.backend();
    start(made, choices);
    choices = with_placement_check(on, choices);
    const std::uint64_t raised_before = errors_.raised();
    const bool single_rank = context_.size() == 1 && map_.replicated_count == 0;
    if (single_rank)
      plan_single_rank(on, made, choices, again);
    else
      count_together(on, made, choices, refusal.has_value(), again);

    if (made.counts_on_host) read_back(on, made);

    made.inbox_rows = shape().exact() ? made.host.offsets[made.experts.size()] : shape().inbox.rows;
    if (made.counts_on_host && errors_.plan_failed(*made.host.verdict, choices.tag, raised_before, refusal))
      return true;
    if (made.counts_on_host && made.host.verdict->must_grow) return false;
    for (int set = 0; set < shape().sets; ++set) {
      made.items[set][0] = made.tokens;
      if (shape().hops() > 0) build_paths(on, made, set);
    }
    return true;
  }

 private:
  static constexpr std::int64_t word_bytes = sizeof(std::int32_t);

  const dispatch_shape& shape() const { return buffers_.current().shape; }
  const workspace& space() const { return buffers_.current().space; }
  const hop_tables& hops() const { return buffers_.current().hops; }

  const std::int32_t* of_hop(const table<std::int32_t>& all, int hop) const {
    return all.data() + std::int64_t{hop} * shape().ranks;
  }

  void load_placement() {
    map_ = slot_map::write(placement_, context_.nodes(), shape().all_slots(),
                           slot_words_.data<std::int32_t>(), state_.slot_words);
    context_.backend().copy(state_.slot_words, slot_words_.data(), slot_words_.bytes());
    placement_fingerprint_ = fingerprint(placement_);
    run(context_.backend(),
        each(1, fill_with<std::uint64_t>{state_.placement_fingerprint, placement_fingerprint_}));
  }

  segments segments_of(const plan_storage& made) const {
    return {.slots = static_cast<std::int32_t>(made.experts.size()),
            .row_alignment = shape().options.row_alignment,
            .rows_per_expert = shape().options.rows_per_expert,
            .capacity = shape().inbox.rows,
            .room = shape().inbox_room,
            .notes = state_.notes,
            .totals = space().totals,
            .starts = space().starts,
            .offsets = made.tables.head.offsets,
            .counts = made.tables.head.counts,
            .inbox_failed = made.tables.head.inbox_failed};
  }

  void plan_single_rank(Backend& on, const plan_storage& made, const plan_input& choices, bool again) {
    const segments cut = segments_of(made);
    const finish_single_rank_plan finish{cut,
                                         finisher(choices, made.tables.head.verdict, !again),
                                         map_.replica_slot,
                                         space().ordinals,
                                         made.tables.addresses[merged_paths][0],
                                         again ? nullptr : state_.rows_received};
    run(on,
        rank_keys(choices.size(), cut.slots, single_rank_slot_key{{choices, state_.notes}, map_.replica_slot},
                  space().ordinals, space().totals),
        scan(cut.slots, single_rank_segment{cut}, space().starts), each(finish.size(), finish));
  }

  void count_together(Backend& on, const plan_storage& made, const plan_input& choices, bool refused,
                      bool again) {
    const counting all{.choices = choices,
                       .map = map_,
                       .block = shape().block(),
                       .hops = shape().hops(),
                       .refused = refused,
                       .cut = segments_of(made),
                       .finisher = finisher(choices, made.tables.head.verdict, !again),
                       .halted = context_.io().halted(),
                       .senders = hops().sender.data(),
                       .expert_counts = space().expert_counts,
                       .ordinals = space().ordinals,
                       .share = space().share,
                       .local_slots = space().local_slots,
                       .records = space().own_records,
                       .arrivals = space().arrivals,
                       .outbound = space().outbound,
                       .inbound = space().inbound,
                       .totals = space().totals,
                       .sent = made.tables.head.sent,
                       .received = made.tables.head.received,
                       .rows_received = again ? nullptr : state_.rows_received};
    const std::int64_t words = shape().ranks * all.block.words();
    const std::tuple count(rank_keys(choices.size(), choices.experts, expert_key{choices, state_.notes},
                                     space().ordinals, space().expert_counts),
                           each(choices.experts, share_of_single_slot{all}));
    const std::tuple find_owners(each(choices.size(), find_owner{all}));
    const std::tuple request(each(words, write_request{all}));
    const std::tuple reply(each(all.cut.slots, total_slot{all}), each(shape().ranks, read_request{all}),
                           scan(all.cut.slots, all.cut, space().starts),
                           each(words, write_reply(all, shape().room())));
    const std::tuple place(each(shape().ranks, read_reply{all}),
                           each(std::max<std::int64_t>(choices.size(), 1), place_rows{all}));
    const auto address_own_node =
        std::tuple(each(shape().hops() == 0 ? choices.size() : 0, last_addresses(made, 0, 0)));
    run_all(on, false, count);
    if (map_.replicated_count > 0) share_replicas(on);
    if (shape().hops() == 0 && context_.size() > 1 && !dense_.sends_messages(all.block.bytes())) {
      // Nothing here needs the host, so a GPU does a decoding step's rounds in two launches.
      const auto post = dense_.posting_steps(space().outbound, space().inbound, all.block.words());
      run_all(on, false, find_owners, request, post);
      run_all(on, false, reply, post, place, address_own_node);
      return;
    }
    run_all(on, false, find_owners);
    for (int set_hop = 0; set_hop < all.block.set_hops; ++set_hop) {
      const int hop = set_hop % shape().hops();
      const next_rank_key arrival{space().own_records,
                                  shape().top_k(),
                                  shape().merging_of(set_hop / shape().hops()),
                                  of_hop(hops().arrival, hop),
                                  of_hop(hops().stays_in_node, hop),
                                  nullptr};
      run(on, rank_keys(choices.size(), shape().ranks, arrival, space().ordinals,
                        space().arrivals + std::int64_t{set_hop} * shape().ranks));
    }
    const add_departures departures{all.block,           shape().ranks, all.hops,
                                    hops().relay.data(), all.arrivals,  all.outbound};
    run_all(on, false, request,
            std::tuple(each(std::int64_t{all.block.departures} * shape().ranks, departures)));
    exchange_words(on, all.block.bytes());
    run_all(on, false, reply);
    exchange_words(on, all.block.bytes());
    run_all(on, false, place, address_own_node);
  }

  void share_replicas(Backend& on) {
    run(on, each(std::int64_t{shape().ranks} * map_.replicated_count,
                 offer_demand{map_, space().expert_counts, space().outbound}));
    exchange_words(on, map_.replicated_count * word_bytes);
    run(on, each(map_.replicated_count,
                 spread_over_replicas{map_, context_.rank(), space().inbound, space().room, space().share}));
  }

  void exchange_words(Backend& on, std::int64_t block_bytes) {
    dense_.all_to_all(on, reinterpret_cast<const std::byte*>(space().outbound),
                      reinterpret_cast<std::byte*>(space().inbound), block_bytes);
  }

  void read_back(Backend& on, plan_storage& made) {
    const memory_block& head = buffers_.current().read_back;
    on.copy(head.data(), made.block.data(), head.bytes());
    context_.wait_for_stream(on);
    std::memcpy(made.host_copy.data(), head.data(), head.bytes());
  }

  /// For the items that a rank holds after so many hops, if it delivers them all.
  write_addresses last_addresses(const plan_storage& made, int set, int level) const {
    return {
        {level == 0 ? space().own_records : space().received_records, shape().choices_per_item(set, level),
         shape().merging_of(set), nullptr, hops().is_neighbour.data(), context_.io().halted()},
        hops().local_index.data(),
        space().ordinals,
        space().peer_starts,
        made.tables.addresses[set][level],
        space().sent_records,
        shape().choices_per_item(set, level + 1)};
  }

  void build_paths(Backend& on, plan_storage& made, int set) {
    for (int level = 0; level <= shape().hops(); ++level) {
      write_addresses write = last_addresses(made, set, level);
      const int onward_per_item = write.onward_per_item;
      const std::int64_t choices = made.items[set][level] * write.key.per_item;
      if (level == shape().hops()) {
        run(on, each(choices, write));
        return;
      }
      write.key.next = of_hop(hops().next, level);
      if (!shape().exact()) {
        write.peer_starts = of_hop(hops().fixed_starts, shape().set_hop_of(set, level));
        run(on, each(shape().bounds[set][level].all_sent * onward_per_item,
                     fill_with<choice_record>{space().sent_records, {}}));
      }
      run(on, rank_keys(choices, shape().ranks, write.key, space().ordinals, space().peer_counts),
          scan(shape().ranks, read_from{space().peer_counts}, space().peer_starts), each(choices, write));
      const std::span<const std::int32_t> received = made.received(shape(), set, level);
      exchange_rows(context_, on, reinterpret_cast<const std::byte*>(space().sent_records),
                    made.sent(shape(), set, level), reinterpret_cast<std::byte*>(space().received_records),
                    received, onward_per_item * std::int64_t{sizeof(choice_record)});
      made.items[set][level + 1] = std::accumulate(received.begin(), received.end(), std::int64_t{0});
    }
  }

  rank_context<Backend>& context_;
  dense_exchange<Backend>& dense_;
  const buffers<Backend>& buffers_;
  placement placement_;
  std::uint64_t placement_fingerprint_ = 0;
  slot_map map_;
  memory_block slot_words_;
  plan_errors<Backend> errors_;
  memory_block state_block_;
  planner_state state_;
};

}  // namespace hmoe::detail
