// Makes plans: counts, agrees on every row's place, and builds the addresses of each hop.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstring>
#include <map>
#include <memory>
#include <numeric>
#include <optional>
#include <vector>

#include <hmoe/dispatch/hop_messages.hpp>
#include <hmoe/dispatch/levels.hpp>
#include <hmoe/dispatch/workspace.hpp>
#include <hmoe/exchange/dense.hpp>

namespace hmoe::detail {

template <class Backend>
class planner {
 public:
  planner(link<Backend>& ranks, dense_exchange<Backend>& dense, const dispatch_shape& shape,
          const workspace& space)
      : link_(ranks),
        dense_(dense),
        shape_(shape),
        space_(space),
        placement_(placement::even(shape.options.experts, shape.ranks)),
        slot_words_(ranks.host_memory(),
                    slot_map::most_words(shape.options.experts, shape.all_slots(), shape.ranks) * word_bytes,
                    "the placement"),
        read_back_(ranks.host_memory(), plan_tables(nullptr, shape).head_bytes, "a plan's counts"),
        status_(ranks.host_memory(), sizeof(plan_status), "a status") {
    *status_.data<plan_status>() = {};
    const auto by_hop = [&](std::vector<std::int32_t> hop_roles::* list) {
      std::vector<std::int32_t> all;
      for (const hop_roles& roles : shape.roles)
        all.insert(all.end(), (roles.*list).begin(), (roles.*list).end());
      return table<std::int32_t>(ranks, all);
    };
    next_ = by_hop(&hop_roles::next);
    arrival_ = by_hop(&hop_roles::arrival);
    last_leg_ = by_hop(&hop_roles::last_leg);
    sender_ = by_hop(&hop_roles::sender);
    std::vector<std::int32_t> list(shape.ranks);
    for (int rank = 0; rank < shape.ranks; ++rank) list[rank] = ranks.nodes().local_index(rank);
    local_index_ = {ranks, list};
    for (int rank = 0; rank < shape.ranks; ++rank)
      list[rank] = ranks.nodes().node_of(rank) == ranks.nodes().node_of(ranks.rank()) ? 1 : 0;
    is_neighbour_ = {ranks, list};
    list.clear();
    for (int set = 0; set < shape.sets && !shape.exact(); ++set) {
      for (const hop_bounds& bounds : shape.bounds[set])
        std::exclusive_scan(bounds.sent.begin(), bounds.sent.end(), std::back_inserter(list), 0);
    }
    fixed_starts_ = {ranks, list};

    Backend& on = ranks.backend();
    run(on, each(1, fill_with<plan_notes>{space.notes, {}}));
    on.zero(space.tally, sizeof(choice_tally));
    on.zero(space.rows_received, shape.ranks * std::int64_t{sizeof(std::int64_t)});
    on.zero(space.outbound, shape.ranks * shape.block().bytes());
    load_placement();
    free_plan();
    ranks.settle(on);
  }

  const placement& current_placement() const { return placement_; }

  /// The stream must be idle.
  void use(const placement& where) {
    placement_ = where;
    load_placement();
  }

  bool sends_messages() const {
    return shape_.hops() > 0 ||
           dense_.sends_messages(std::max(shape_.block().bytes(), map_.replicated_count * word_bytes));
  }

  /// A plan that nobody holds. Only this allocates, when more are alive than ever before.
  std::shared_ptr<plan_storage> free_plan() {
    const auto found =
        std::ranges::find_if(pool_, [](const auto& storage) { return storage.use_count() == 1; });
    if (found != pool_.end()) return *found;
    return pool_.emplace_back(std::make_shared<plan_storage>(shape_, link_.memory(), link_.keep_memory()));
  }

  /// The body of the collective call. `refusal` is this rank's own, on entry; on return it is the error to
  /// throw.
  void make(plan_storage& made, plan_input choices, std::optional<error>& refusal) {
    Backend& on = link_.backend();
    made.owner = link_.peers().current().object;
    made.number = link_.peers().current().number;
    made.tokens = choices.weights.rows;
    made.experts.assign(placement_.experts_of(link_.rank()).begin(),
                        placement_.experts_of(link_.rank()).end());
    std::uint64_t* const raised = &status_.data<plan_status>()->raised;
    const std::uint64_t raised_before = load_acquire(raised);
    const bool lone = link_.size() == 1 && map_.replicated_count == 0;
    if (lone)
      plan_alone(on, made, choices);
    else
      count_together(on, made, choices, refusal.has_value());

    made.counts_on_host = shape_.exact() || Backend::is_host;
    if (made.counts_on_host) read_back(on, made);
    made.inbox_rows = shape_.exact() ? made.host.offsets[made.experts.size()] : shape_.inbox.rows;
    if (made.counts_on_host && judge(*made.host.verdict, choices.tag, refusal)) {
      store_release(raised, raised_before);  // what is thrown is not reported again
      return;
    }
    for (int set = 0; set < shape_.sets; ++set) {
      made.items[set][0] = made.tokens;
      if (!lone) build_paths(on, made, set);
    }
  }

  /// The first problem that a fixed-size plan has met since the last time.
  std::optional<error> take_status() {
    auto* const status = status_.data<plan_status>();
    if (load_acquire(&status->raised) == 0) return std::nullopt;
    const plan_verdict verdict = status->verdict;
    store_release(&status->raised, 0);
    if (verdict.refusing_rank == unset && verdict.rank_with_other_tag != unset)
      return other_tags(text(name(verdict.rank_with_other_tag), " gave another than this rank"));
    if (verdict.refusing_rank == unset) return overflow(verdict);
    if (verdict.bad_choice != unset)
      return error(errc::invalid_argument,
                   text("on ", name(link_.rank()), ", ", bad_id(verdict), " That token's outputs are NaN."));
    return error(
        errc::invalid_argument,
        text(name(verdict.refusing_rank), " gave plan bad ids or arguments; its own error has the details."));
  }

 private:
  static constexpr std::int64_t word_bytes = sizeof(std::int32_t);

  std::string name(int rank) const { return name_ranks({rank}, link_.nodes()); }
  const std::int32_t* of_hop(const table<std::int32_t>& all, int hop) const {
    return all.data() + std::int64_t{hop} * shape_.ranks;
  }

  void load_placement() {
    map_ = slot_map::write(placement_, link_.nodes(), slot_words_.data<std::int32_t>(), space_.slot_words);
    link_.backend().copy(space_.slot_words, slot_words_.data(), slot_words_.bytes());
  }

  segments segments_of(const plan_storage& made) const {
    return {.slots = static_cast<std::int32_t>(made.experts.size()),
            .row_alignment = shape_.options.row_alignment,
            .rows_per_expert = shape_.options.rows_per_expert,
            .capacity = shape_.inbox.rows,
            .notes = space_.notes,
            .totals = space_.totals,
            .starts = space_.starts,
            .offsets = made.tables.head.offsets,
            .counts = made.tables.head.counts,
            .inbox_failed = made.tables.head.inbox_failed};
  }

  plan_closer closer_of(const plan_storage& made, const plan_input& choices) const {
    return {choices, space_.notes, made.tables.head.verdict,
            shape_.exact() ? nullptr : status_.data<plan_status>(), space_.tally};
  }

  void plan_alone(Backend& on, const plan_storage& made, const plan_input& choices) {
    const segments cut = segments_of(made);
    const finish_lone_plan finish{cut,
                                  closer_of(made, choices),
                                  map_.replica_slot,
                                  space_.ordinals,
                                  made.tables.addresses[merged_paths][0],
                                  space_.rows_received};
    run(on,
        rank_keys(choices.size(), cut.slots, lone_slot_key{{choices, space_.notes}, map_.replica_slot},
                  space_.ordinals, space_.totals),
        scan(cut.slots, lone_segment{cut}, space_.starts), each(finish.size(), finish));
  }

  void count_together(Backend& on, const plan_storage& made, const plan_input& choices, bool refused) {
    const counting all{.choices = choices,
                       .map = map_,
                       .block = shape_.block(),
                       .hops = shape_.hops(),
                       .refused = refused,
                       .cut = segments_of(made),
                       .closer = closer_of(made, choices),
                       .halted = link_.carrier().halted(),
                       .senders = sender_.data(),
                       .expert_counts = space_.expert_counts,
                       .ordinals = space_.ordinals,
                       .share = space_.share,
                       .local_slots = space_.local_slots,
                       .records = space_.own_records,
                       .arrivals = space_.arrivals,
                       .outbound = space_.outbound,
                       .inbound = space_.inbound,
                       .totals = space_.totals,
                       .sent = made.tables.head.sent,
                       .received = made.tables.head.received,
                       .rows_received = space_.rows_received};
    const std::int64_t words = shape_.ranks * all.block.words();
    run(on,
        rank_keys(choices.size(), choices.experts, expert_key{choices, space_.notes}, space_.ordinals,
                  space_.expert_counts),
        each(choices.experts, share_of_single_slot{all}));
    if (map_.replicated_count > 0) share_replicas(on);
    run(on, each(choices.size(), find_owner{all}));
    for (int lane = 0; lane < all.block.lanes; ++lane) {
      const int hop = lane % shape_.hops();
      const next_rank_key arrival{
          space_.own_records,    shape_.top_k(),         shape_.merging_of(lane / shape_.hops()),
          of_hop(arrival_, hop), of_hop(last_leg_, hop), nullptr};
      run(on, rank_keys(choices.size(), shape_.ranks, arrival, space_.ordinals,
                        space_.arrivals + std::int64_t{lane} * shape_.ranks));
    }
    run(on, each(words, write_request{all}));
    swap_words(on, all.block.bytes());
    run(on, each(all.cut.slots, total_slot{all}), each(shape_.ranks, read_request{all}),
        scan(all.cut.slots, all.cut, space_.starts), each(words, write_reply{all}));
    swap_words(on, all.block.bytes());
    run(on, each(shape_.ranks, read_reply{all}),
        each(std::max<std::int64_t>(choices.size(), 1), place_rows{all}));
  }

  void share_replicas(Backend& on) {
    run(on, each(std::int64_t{shape_.ranks} * map_.replicated_count,
                 offer_demand{map_, space_.expert_counts, space_.outbound}));
    swap_words(on, map_.replicated_count * word_bytes);
    run(on, each(map_.replicated_count,
                 spread_over_replicas{map_, link_.rank(), space_.inbound, space_.room, space_.share}));
  }

  void swap_words(Backend& on, std::int64_t block_bytes) {
    dense_.all_to_all(on, reinterpret_cast<const std::byte*>(space_.outbound),
                      reinterpret_cast<std::byte*>(space_.inbound), block_bytes);
  }

  void read_back(Backend& on, plan_storage& made) {
    on.copy(read_back_.data(), made.block.data(), read_back_.bytes());
    link_.settle(on);
    std::memcpy(made.host_copy.data(), read_back_.data(), read_back_.bytes());
  }

  /// Returns whether the plan failed. All ranks see the same verdict, so all take the same branch. With fixed
  /// sizes only bad arguments and unequal tags fail it, since the ranks cannot go on together.
  bool judge(const plan_verdict& verdict, std::int32_t tag, std::optional<error>& refusal) {
    if (verdict.refusing_rank != unset) {
      refusal = try_together(link_.peers(), [&] {
        if (refusal) throw error(*refusal);
        if (shape_.exact() && verdict.bad_choice != unset)
          throw error(errc::invalid_argument, bad_id(verdict));
      });
    }
    if (!refusal && verdict.rank_with_other_tag != unset) {
      std::map<int, std::string> tags;
      for (const std::int32_t given : gather(link_.peers(), tag))
        tags.emplace(static_cast<int>(tags.size()), text(static_cast<std::uint32_t>(given)));
      refusal = other_tags(name_differences(tags));
    }
    if (!refusal && shape_.exact() && verdict.overflowing_rank != unset) refusal = overflow(verdict);
    return refusal.has_value();
  }

  static error other_tags(const std::string& which) {
    return {errc::disagreement,
            text("ranks disagree on the plan's tag: ", which,
                 ". They are in different layers; all ranks must call the same layers in the same order.")};
  }

  std::string bad_id(const plan_verdict& verdict) const {
    return text("ids[", verdict.bad_choice / shape_.top_k(), ", ", verdict.bad_choice % shape_.top_k(),
                "] is ", verdict.bad_id, "; an id must be from 0 to ", shape_.options.experts - 1,
                ", or -1 for none.");
  }

  error overflow(const plan_verdict& verdict) const {
    const bool per_expert = shape_.options.rows_per_expert != 0;
    return {
        errc::overflow,
        text(per_expert ? "an expert on " : "the inbox of ", name(verdict.overflowing_rank), " needs ",
             verdict.rows_needed, " rows, but ", per_expert ? "rows_per_expert is " : "max_inbox_rows is ",
             per_expert ? shape_.options.rows_per_expert : shape_.inbox.rows,
             ". Build a dispatcher with a larger bound, or limit the routing's capacity.")};
  }

  void build_paths(Backend& on, plan_storage& made, int set) {
    for (int level = 0; level <= shape_.hops(); ++level) {
      const bool last = level == shape_.hops();
      const int per_item = shape_.choices_per_item(set, level);
      const int onward_per_item = shape_.choices_per_item(set, level + 1);
      const std::int64_t choices = made.items[set][level] * per_item;
      const next_rank_key key{level == 0 ? space_.own_records : space_.received_records,
                              per_item,
                              shape_.merging_of(set),
                              last ? nullptr : of_hop(next_, level),
                              is_neighbour_.data(),
                              link_.carrier().halted()};
      write_addresses write{key,
                            local_index_.data(),
                            space_.ordinals,
                            space_.peer_starts,
                            made.tables.addresses[set][level],
                            space_.sent_records,
                            onward_per_item};
      if (last) {
        run(on, each(choices, write));
        return;
      }
      if (!shape_.exact()) {
        write.peer_starts = of_hop(fixed_starts_, shape_.lane(set, level));
        run(on, each(shape_.bounds[set][level].all_sent * onward_per_item,
                     fill_with<record>{space_.sent_records, {}}));
      }
      run(on, rank_keys(choices, shape_.ranks, key, space_.ordinals, space_.peer_counts),
          scan(shape_.ranks, read_from{space_.peer_counts}, space_.peer_starts), each(choices, write));
      const std::span<const std::int32_t> received = made.received(shape_, set, level);
      exchange_rows(link_, on, reinterpret_cast<const std::byte*>(space_.sent_records),
                    made.sent(shape_, set, level), reinterpret_cast<std::byte*>(space_.received_records),
                    received, onward_per_item * std::int64_t{sizeof(record)});
      made.items[set][level + 1] = std::accumulate(received.begin(), received.end(), std::int64_t{0});
    }
  }

  link<Backend>& link_;
  dense_exchange<Backend>& dense_;
  const dispatch_shape& shape_;
  const workspace& space_;
  placement placement_;
  slot_map map_;
  memory_block slot_words_;
  memory_block read_back_;
  memory_block status_;
  table<std::int32_t> next_;
  table<std::int32_t> arrival_;
  table<std::int32_t> last_leg_;
  table<std::int32_t> sender_;
  table<std::int32_t> is_neighbour_;
  table<std::int32_t> local_index_;
  table<std::int32_t> fixed_starts_;
  std::vector<std::shared_ptr<plan_storage>> pool_;
};

}  // namespace hmoe::detail
