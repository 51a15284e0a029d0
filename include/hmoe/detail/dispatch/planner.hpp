// Makes plans: counts, agrees on every row's place, and builds the addresses of each hop.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <map>
#include <numeric>
#include <optional>
#include <span>
#include <string>

#include <hmoe/detail/all_to_all/dense.hpp>
#include <hmoe/detail/dispatch/address_tables.hpp>
#include <hmoe/detail/dispatch/buffers.hpp>
#include <hmoe/detail/dispatch/hop_messages.hpp>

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
  planner(rank_context<Backend>& ranks, dense_exchange<Backend>& dense, const buffers<Backend>& memory)
      : context_(ranks),
        dense_(dense),
        buffers_(memory),
        placement_(placement::even(shape().options.experts, shape().ranks)),
        slot_words_(ranks.host_memory(), planner_state::slot_bytes(shape()), "the placement"),
        status_(ranks.host_memory(), sizeof(plan_status), "a status"),
        state_block_(ranks.memory(), planner_state(nullptr, shape()).bytes, "the placement and the counters"),
        state_(state_block_.data(), shape()) {
    *status_.data<plan_status>() = {};
    Backend& on = ranks.backend();
    on.zero(state_block_.data(), state_block_.bytes());
    run(on, each(1, fill_with<plan_notes>{state_.notes, {}}));
    load_placement();
    ranks.wait_for_stream(on);
  }

  const planner_state& state() const { return state_; }
  const placement& current_placement() const { return placement_; }

  /// The stream must be idle.
  void use(const placement& where) {
    placement_ = where;
    load_placement();
  }

  bool sends_messages() const {
    return shape().hops() > 0 ||
           dense_.sends_messages(std::max(shape().block().bytes(), map_.replicated_count * word_bytes));
  }

  /// The body of the collective call. `refusal` is this rank's own, on entry; on return it is the error to
  /// throw. Gives false, on all ranks, if the buffers must grow; the plan is then made `again`.
  bool make(plan_storage& made, plan_input choices, std::optional<error>& refusal, bool again) {
    Backend& on = context_.backend();
    made.owner = context_.peers().current().object;
    made.number = context_.peers().current().number;
    made.tokens = choices.tokens;
    made.experts.assign(placement_.experts_of(context_.rank()).begin(),
                        placement_.experts_of(context_.rank()).end());
    if (!shape().exact() && on.capturing()) {
      choices.current_placement = state_.placement_fingerprint;
      choices.captured_placement = placement_fingerprint_;
    }
    std::uint64_t* const raised = &status_.data<plan_status>()->raised;
    const std::uint64_t raised_before = load_acquire(raised);
    const bool single_rank = context_.size() == 1 && map_.replicated_count == 0;
    if (single_rank)
      plan_single_rank(on, made, choices, again);
    else
      count_together(on, made, choices, refusal.has_value(), again);

    made.counts_on_host = shape().exact() || Backend::host_can_read;
    if (made.counts_on_host) read_back(on, made);

    made.inbox_rows = shape().exact() ? made.host.offsets[made.experts.size()] : shape().inbox.rows;
    if (made.counts_on_host && plan_failed(*made.host.verdict, choices.tag, refusal)) {
      store_release(raised, raised_before);  // what is thrown is not reported again
      return true;
    }
    if (made.counts_on_host && made.host.verdict->must_grow) return false;
    for (int set = 0; set < shape().sets; ++set) {
      made.items[set][0] = made.tokens;
      if (!single_rank) build_paths(on, made, set);
    }
    return true;
  }

  /// The first problem that a fixed-size plan has met since the last time.
  std::optional<error> take_status() {
    auto* const status = status_.data<plan_status>();
    if (load_acquire(&status->raised) == 0) return std::nullopt;
    const plan_verdict verdict = status->verdict;
    store_release(&status->raised, 0);
    if (verdict.stale_graph) {
      return error(errc::invalid_argument,
                   "a graph that was captured before set_placement was replayed, and its outputs are NaN; "
                   "capture it again.");
    }
    if (verdict.refusing_rank == unset && verdict.rank_with_other_tag != unset)
      return other_tags(text(name(verdict.rank_with_other_tag), " gave another than this rank"));
    if (verdict.refusing_rank == unset) return overflow(verdict);
    if (verdict.bad_choice != unset)
      return error(errc::invalid_argument, text("on ", name(context_.rank()), ", ", bad_id(verdict),
                                                " That token's outputs are NaN."));
    return error(
        errc::invalid_argument,
        text(name(verdict.refusing_rank), " gave plan bad ids or arguments; its own error has the details."));
  }

 private:
  static constexpr std::int64_t word_bytes = sizeof(std::int32_t);

  const dispatch_shape& shape() const { return buffers_.current().shape; }
  const workspace& space() const { return buffers_.current().space; }
  const hop_tables& hops() const { return buffers_.current().hops; }

  std::string name(int rank) const { return name_ranks({rank}, context_.nodes()); }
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

  plan_finisher finisher_of(const plan_storage& made, const plan_input& choices, bool again) const {
    return {choices, state_.notes, made.tables.head.verdict,
            shape().exact() ? nullptr : status_.data<plan_status>(), again ? nullptr : state_.tally};
  }

  void plan_single_rank(Backend& on, const plan_storage& made, const plan_input& choices, bool again) {
    const segments cut = segments_of(made);
    const finish_single_rank_plan finish{cut,
                                         finisher_of(made, choices, again),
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
                       .finisher = finisher_of(made, choices, again),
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
    run(on,
        rank_keys(choices.size(), choices.experts, expert_key{choices, state_.notes}, space().ordinals,
                  space().expert_counts),
        each(choices.experts, share_of_single_slot{all}));
    if (map_.replicated_count > 0) share_replicas(on);
    run(on, each(choices.size(), find_owner{all}));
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
    run(on, each(words, write_request{all}),
        each(std::int64_t{all.block.departures} * shape().ranks, departures));
    exchange_words(on, all.block.bytes());
    run(on, each(all.cut.slots, total_slot{all}), each(shape().ranks, read_request{all}),
        scan(all.cut.slots, all.cut, space().starts), each(words, write_reply(all, shape().room())));
    exchange_words(on, all.block.bytes());
    run(on, each(shape().ranks, read_reply{all}),
        each(std::max<std::int64_t>(choices.size(), 1), place_rows{all}));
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

  /// Returns whether the plan failed. All ranks see the same verdict, so all take the same branch. With fixed
  /// sizes only bad arguments and unequal tags fail it, since the ranks cannot go on together.
  bool plan_failed(const plan_verdict& verdict, std::int32_t tag, std::optional<error>& refusal) {
    if (verdict.refusing_rank != unset) {
      refusal = try_together(context_.peers(), [&] {
        if (refusal) throw error(*refusal);
        if (shape().exact() && verdict.bad_choice != unset)
          throw error(errc::invalid_argument, bad_id(verdict));
      });
    }
    if (!refusal && verdict.rank_with_other_tag != unset) {
      std::map<int, std::string> tags;
      for (const std::int32_t given : gather(context_.peers(), tag))
        tags.emplace(static_cast<int>(tags.size()), text(static_cast<std::uint32_t>(given)));
      refusal = other_tags(name_differences(tags));
    }
    if (!refusal && shape().exact() && verdict.overflowing_rank != unset) refusal = overflow(verdict);
    return refusal.has_value();
  }

  static error other_tags(const std::string& which) {
    return {errc::disagreement,
            text("ranks disagree on the plan's tag: ", which,
                 ". They are in different layers; all ranks must call the same layers in the same order.")};
  }

  std::string bad_id(const plan_verdict& verdict) const {
    return text("ids[", verdict.bad_choice / shape().top_k(), ", ", verdict.bad_choice % shape().top_k(),
                "] is ", verdict.bad_id, "; an id must be from 0 to ", shape().options.experts - 1,
                ", or -1 for none.");
  }

  error overflow(const plan_verdict& verdict) const {
    const bool per_expert = shape().options.rows_per_expert != 0;
    return {
        errc::overflow,
        text(per_expert ? "an expert on " : "the inbox of ", name(verdict.overflowing_rank), " needs ",
             verdict.rows_needed, " rows, but ", per_expert ? "rows_per_expert is " : "max_inbox_rows is ",
             per_expert ? shape().options.rows_per_expert : shape().inbox.rows,
             ". Build a dispatcher with a larger bound, or limit the routing's capacity.")};
  }

  void build_paths(Backend& on, plan_storage& made, int set) {
    for (int level = 0; level <= shape().hops(); ++level) {
      const bool last = level == shape().hops();
      const int per_item = shape().choices_per_item(set, level);
      const int onward_per_item = shape().choices_per_item(set, level + 1);
      const std::int64_t choices = made.items[set][level] * per_item;
      const next_rank_key key{level == 0 ? space().own_records : space().received_records,
                              per_item,
                              shape().merging_of(set),
                              last ? nullptr : of_hop(hops().next, level),
                              hops().is_neighbour.data(),
                              context_.io().halted()};
      write_addresses write{key,
                            hops().local_index.data(),
                            space().ordinals,
                            space().peer_starts,
                            made.tables.addresses[set][level],
                            space().sent_records,
                            onward_per_item};
      if (last) {
        run(on, each(choices, write));
        return;
      }
      if (!shape().exact()) {
        write.peer_starts = of_hop(hops().fixed_starts, shape().set_hop_of(set, level));
        run(on, each(shape().bounds[set][level].all_sent * onward_per_item,
                     fill_with<choice_record>{space().sent_records, {}}));
      }
      run(on, rank_keys(choices, shape().ranks, key, space().ordinals, space().peer_counts),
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
  memory_block status_;
  memory_block state_block_;
  planner_state state_;
};

}  // namespace hmoe::detail
