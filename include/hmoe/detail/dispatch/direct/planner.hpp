// A direct dispatch: the call in which a plan arrives with its rows.
#pragma once

#include <cstdint>
#include <cstring>
#include <memory>
#include <optional>
#include <string>
#include <tuple>

#include <hmoe/detail/dispatch/direct/mover.hpp>
#include <hmoe/detail/dispatch/direct/replica_rule.hpp>
#include <hmoe/detail/dispatch/direct/shared_tokens.hpp>
#include <hmoe/detail/dispatch/planner.hpp>

namespace hmoe::detail {

template <class Backend>
class direct_planner {
  using buffer_set = direct_buffers<Backend>;

 public:
  /// `planned` has the placement, the counters and the status, which all paths share.
  direct_planner(rank_context<Backend>& ranks, const dispatch_shape& shape, element_type type,
                 planner<Backend>& planned, direct_inboxes<Backend>& inboxes,
                 const direct_mover<Backend>& mover)
      : context_(ranks),
        shape_(shape),
        planned_(planned),
        inboxes_(inboxes),
        mover_(mover),
        for_own_tokens_(ranks, shape, type, false, inboxes),
        for_shared_tokens_(ranks, shape, type, true, inboxes) {}

  bool has_buffers(dispatch_path path) { return buffers_of(path).current() != nullptr; }
  /// Once it has buffers.
  bool sends_messages(dispatch_path path) {
    const direct_routes& routes = buffers_of(path).current()->routes;
    return !routes.outward[with_source].empty() || !routes.outward[with_relay].empty();
  }
  const std::string& why_no_windows() const {
    return (for_own_tokens_.why_no_windows().empty() ? for_shared_tokens_ : for_own_tokens_).why_no_windows();
  }

  /// The whole collective call. On entry the outcome has an inbox, or this rank's refusal.
  void dispatch(Backend& on, transfer job) {
    call_outcome& outcome = *job.outcome;
    context_.collective(on, job.identity(), [&] {
      // Where freeing waits for every kernel, it is left to the next growth.
      if constexpr (!Backend::freeing_waits) buffers_of(job.path).release_outgrown();
      const packet_layout layout(shape_.top_k(), job.wire_bytes());
      const std::shared_ptr<direct_plan> made =
          job.path == dispatch_path::shared ? plan_shared(on, job) : plan_arrivals(on, job, layout);
      if (!made) return;
      if (!inboxes_.make_room(outcome.buffer, made->inbox_rows)) go_without_inbox(on, *made);
      outcome.buffer->plan = made.get();
      job.plan = made.get();
      job.buffer = outcome.buffer.get();
      mover_.fill_inbox(on, job, layout);
      outcome.made = plan(made);
    });
  }

 private:
  /// Up to this many choices over all ranks, one block plans sooner than a dozen launches would start.
  static constexpr std::int64_t most_choices_for_one_block = std::int64_t{1} << 15;

  growing_direct_buffers<Backend>& buffers_of(dispatch_path path) {
    return path == dispatch_path::shared ? for_shared_tokens_ : for_own_tokens_;
  }
  plan_notes* notes() const { return planned_.state().notes; }

  /// Null if the call is refused, on all ranks.
  std::shared_ptr<direct_plan> plan_arrivals(Backend& on, const transfer& job, const packet_layout& layout) {
    std::optional<error>& refusal = job.outcome->refusal;
    std::int64_t most_tokens = 0;
    if (!has_buffers(job.path)) most_tokens = std::ranges::max(gather(context_.peers(), job.choices.tokens));
    for (bool grows = !has_buffers(job.path);; grows = true) {
      if (const std::optional<error> failure = grows ? for_own_tokens_.grow(on, most_tokens) : std::nullopt) {
        refusal = failure;
        return nullptr;
      }
      buffer_set& memory = *for_own_tokens_.current();
      std::shared_ptr<direct_plan> made = start_plan(job, memory);
      const std::uint64_t raised_before = planned_.errors().raised();
      direct_messages messages(context_, on, memory, shape_.exact());
      exchange_packets(on, job, layout, memory, messages, *made);
      read_back(on, memory, *made);
      if (!made->counts_on_host) return refusal ? nullptr : made;
      messages.count_first_packets(*made, layout);
      plan_verdict verdict = made->host.totals->verdict;
      verdict.overflowing_rank = unset;  // no other rank knows of it yet
      if (planned_.errors().plan_failed(verdict, job.choices.tag, raised_before, refusal)) return nullptr;
      if (!verdict.must_grow) return made;
      most_tokens = made->host.totals->most_tokens;
    }
  }

  void exchange_packets(Backend& on, transfer job, const packet_layout& layout, const buffer_set& memory,
                        direct_messages<Backend>& messages, const direct_plan& made) {
    const auto tokens = static_cast<std::int32_t>(job.choices.tokens);
    if (tokens > memory.routes.room) job.choices.tokens = 0;
    job.choices = planned_.with_placement_check(on, job.choices);
    const bool small = job.choices.size() * shape_.ranks <= most_choices_for_one_block;
    const auto sending = sending_steps(job, tokens, layout, memory, made);
    const auto receiving = std::tuple_cat(memory.barrier_steps(), receiving_steps(job, layout, memory, made));
    if (memory.routes.groups.count == 1) {
      mover_.fill_packets(on, job, memory, {memory.scratch().each_token, job.choices.tokens, 1}, layout);
      run_all(on, small, sending, receiving);
      return;
    }
    const packet_hop& hop = memory.routes.outward[with_source];
    run_all(on, small, sending, std::tuple(messages.open(hop)));
    mover_.fill_packets(on, job, memory, {made.tables.to_packets, job.choices.tokens, shape_.top_k()},
                        layout);
    messages.send_first_packets(layout);
    run_all(on, small, std::tuple(messages.close(hop)), receiving);
  }

  routed_choices routed(const buffer_set& memory) const {
    return {memory.scratch().records, memory.destinations(), static_cast<std::uint32_t>(shape_.top_k()),
            context_.rank()};
  }

  auto sending_steps(const transfer& job, std::int32_t tokens, const packet_layout& layout,
                     const buffer_set& memory, const direct_plan& made) const {
    const direct_scratch& scratch = memory.scratch();
    const direct_head& head = made.tables.head;
    const outgoing_packets packets{memory.before_barrier(), memory.routes.groups, layout,
                                   memory.most.by_choice, context_.halted()};
    const packet_header common{.message = {context_.peers().current().tag(), 0},
                               .items = 0,
                               .back_rows = 0,
                               .tokens = tokens,
                               .tag = job.choices.tag,
                               .refused = job.outcome->refusal ? 1 : 0};
    const std::int64_t choices = job.choices.size();
    const std::int32_t groups = packets.groups.count;
    return std::tuple(
        each(choices, find_slots{job.choices, planned_.map(), context_.rank(), notes(), scratch.records}),
        rank_keys(groups == 1 ? 0 : choices, groups, packet_key{routed(memory)}, scratch.item_numbers,
                  head.items),
        rank_keys(packets.by_choice ? choices : 0, groups, back_row_key{routed(memory)}, scratch.back_rows,
                  head.back_rows),
        each(choices, write_records{routed(memory), packets, scratch.item_numbers, scratch.back_rows,
                                    made.tables.to_packets, made.tables.final_terms}),
        each(groups, write_headers{packets, common, static_cast<std::int32_t>(job.choices.tokens), notes(),
                                   head.items, head.back_rows}));
  }

  auto receiving_steps(const transfer& job, const packet_layout& layout, const buffer_set& memory,
                       const direct_plan& made) const {
    const direct_scratch& scratch = memory.scratch();
    const direct_tables& tables = made.tables;
    const direct_sizes& most = memory.most;
    const bool of_tokens = job.path == dispatch_path::tokens;
    const arrived_packets all{memory.sources(),   memory.after_barrier(), layout,
                              scratch.first_item, scratch.source_of,      scratch.arrived,
                              shape_.ranks,       shape_.top_k(),         context_.rank()};
    const std::int32_t* const items = scratch.first_item + shape_.ranks;
    std::int32_t* const own_choices = &scratch.state->own_choices;
    const finish_direct_plan finish = finish_of(job, memory, made, items);
    return std::tuple(
        scan(most.ranks,
             read_header{all, job.choices.tag, context_.halted(), notes(), tables.head.items + most.ranks,
                         tables.head.back_rows + most.ranks, own_choices},
             scratch.first_item),
        limited(scan(most.items, count_own_choices{all}, scratch.first_choice), items),
        limited(
            scan(of_tokens ? most.items : 0, has_own_choice{scratch.first_choice, items}, scratch.token_row),
            items),
        limited(each(most.items, list_own_choices{all, scratch.first_choice, scratch.slot_of, own_choices}),
                items),
        limited(rank_keys(most.items * most.k, finish.cut.slots, listed_slot{scratch.slot_of, own_choices},
                          scratch.ordinals, scratch.totals),
                own_choices),
        scan(finish.cut.slots, finish.cut, scratch.starts),
        limited(each(most.items,
                     place_arrivals{all, finish.inbox, notes(), memory.destinations(), scratch.first_choice,
                                    scratch.ordinals, scratch.starts, tables, most.by_choice}),
                items),
        each(of_tokens && !shape_.exact() ? finish.inbox.capacity * most.k : 0,
             clear_spare_tokens{finish.inbox, notes(), most.k, tables.slots, tables.weights}),
        each(most.ranks, count_rows_received{scratch.first_item, scratch.first_choice, notes(), most.tokens,
                                             planned_.state().rows_received}),
        each(finish.cut.slots + 1, finish));
  }

  /// Its ranks have the same tokens, so they all grow, or none does.
  std::shared_ptr<direct_plan> plan_shared(Backend& on, transfer job) {
    std::optional<error>& refusal = job.outcome->refusal;
    if (!has_buffers(job.path) || job.choices.tokens > for_shared_tokens_.current()->routes.room)
      refusal = for_shared_tokens_.grow(on, job.choices.tokens);
    if (refusal) return nullptr;
    buffer_set& memory = *for_shared_tokens_.current();
    std::shared_ptr<direct_plan> made = start_plan(job, memory);
    job.choices = planned_.with_placement_check(on, job.choices);
    const direct_scratch& scratch = memory.scratch();
    const finish_direct_plan finish = finish_of(job, memory, *made, scratch.first_item);
    const std::int32_t slots = finish.cut.slots;
    run_all(
        on, job.choices.size() <= most_choices_for_one_block / shape_.top_k(),
        std::tuple(
            each(1, fill_with<std::int32_t>{scratch.first_item, static_cast<std::int32_t>(made->tokens)}),
            each(job.choices.size(),
                 find_slots{job.choices, planned_.map(), every_rank, notes(), scratch.records}),
            rank_keys(job.choices.size(), slots, own_slot_key{routed(memory)}, scratch.ordinals,
                      scratch.totals),
            scan(slots, finish.cut, scratch.starts),
            each(made->tokens, place_shared_token{routed(memory), finish.inbox, notes(), scratch.ordinals,
                                                  scratch.starts, made->tables, memory.routes.sources.front(),
                                                  memory.routes.node_sums, memory.most.by_choice}),
            each(1,
                 count_shared_rows{scratch.totals, slots, planned_.state().rows_received + context_.rank()}),
            each(slots + 1, finish)));
    read_back(on, memory, *made);
    made->items = made->tokens;
    return made;
  }

  /// The most rows that the plan's inbox may have.
  std::int64_t capacity(dispatch_path path) const {
    if (path != dispatch_path::tokens) return shape_.inbox.rows;
    return std::min(shape_.inbox.rows, shape_.ranks * shape_.options.max_tokens);
  }

  finish_direct_plan finish_of(const transfer& job, const buffer_set& memory, const direct_plan& made,
                               const std::int32_t* items) const {
    const direct_scratch& scratch = memory.scratch();
    const direct_head& head = made.tables.head;
    const bool of_tokens = job.path == dispatch_path::tokens;
    const segments cut{.slots = static_cast<std::int32_t>(made.experts.size()),
                       .row_alignment = of_tokens ? 1 : shape_.options.row_alignment,
                       .rows_per_expert = of_tokens ? 0 : shape_.options.rows_per_expert,
                       .capacity = 0,
                       .room = 0,
                       .notes = notes(),
                       .totals = scratch.totals,
                       .starts = scratch.starts,
                       .offsets = head.offsets,
                       .counts = head.counts,
                       .inbox_failed = nullptr};
    return {cut,
            {scratch.starts + cut.slots, of_tokens ? scratch.token_row : nullptr, items, capacity(job.path)},
            planned_.finisher(job.choices, &head.totals->verdict, true),
            head.totals,
            memory.routes.room,
            static_cast<std::int32_t>(memory.most.results_per_item()),
            context_.rank(),
            job.path == dispatch_path::shared};
  }

  std::shared_ptr<direct_plan> start_plan(const transfer& job, buffer_set& memory) const {
    std::shared_ptr<direct_plan> made = memory.free_plan();
    planned_.start(*made, job.choices);
    made->path = job.path;
    const bool of_tokens = job.path == dispatch_path::tokens;
    made->token_slots = of_tokens ? made->tables.slots : nullptr;
    made->token_weights = of_tokens ? made->tables.weights : nullptr;
    return made;
  }

  void read_back(Backend& on, const buffer_set& memory, direct_plan& made) {
    if (made.counts_on_host && !Backend::host_can_read) {
      on.copy(memory.read_back(), made.block.data(), made.tables.head_bytes);
      context_.wait_for_stream(on);
      std::memcpy(made.host_copy.data(), memory.read_back(), made.tables.head_bytes);
    }
    made.items = made.counts_on_host ? made.host.totals->live_items : memory.most.items;
    made.inbox_rows = shape_.exact() ? made.host.totals->live_rows : capacity(made.path);
  }

  /// Turns the plan into one that has overflowed.
  void go_without_inbox(Backend& on, direct_plan& made) {
    const direct_tables& tables = made.tables;
    direct_totals totals = *made.host.totals;
    totals.own_verdict.overflowing_rank = context_.rank();
    totals.own_verdict.rows_needed = std::exchange(totals.live_rows, 0);
    const std::int64_t choices = made.items * shape_.top_k();
    run(on, each(choices, fail_inbox_address{tables.in_inbox}));
    run(on, each(tables.message_terms == nullptr ? 0 : choices, fail_inbox_address{tables.message_terms}));
    run(on, each(made.tokens * shape_.top_k(), fail_inbox_address{tables.final_terms}));
    run(on, each(1, fill_with<direct_totals>{tables.head.totals, totals}));
    const std::int64_t slot_bytes = std::ssize(made.experts) * std::int64_t{sizeof(std::int32_t)};
    on.zero(tables.head.offsets + 1, slot_bytes);
    on.zero(tables.head.counts, slot_bytes);
    read_back(on, buffer_set::of(made), made);
  }

  rank_context<Backend>& context_;
  const dispatch_shape& shape_;
  planner<Backend>& planned_;
  direct_inboxes<Backend>& inboxes_;
  const direct_mover<Backend>& mover_;
  growing_direct_buffers<Backend> for_own_tokens_;
  growing_direct_buffers<Backend> for_shared_tokens_;
};

}  // namespace hmoe::detail
