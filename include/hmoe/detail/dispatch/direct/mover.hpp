// Moves rows along a direct plan. Tokens go into packets, from which each rank fills its own inbox. On the
// way back each rank sums where its experts' rows lie, a relay sums its node's, and the source sums the rest.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <tuple>

#include <hmoe/detail/dispatch/direct/messages.hpp>
#include <hmoe/detail/dispatch/direct/verdicts.hpp>
#include <hmoe/detail/dispatch/inbox_rows.hpp>
#include <hmoe/detail/dispatch/plan_errors.hpp>

namespace hmoe::detail {

// The weights' gradient comes back as a sum of rows of k floats, in which each value has its choice's column.

/// By item and choice.
struct spread_row_gradient {
  item_addresses where;
  const float* gradients;
  matrix_view<float> rows;

  HMOE_HOST_DEVICE void operator()(std::int64_t i) const {
    if (is_set(where.halted) || i >= where.live_items() * where.per_item || !where.all[i].in_inbox()) return;
    const std::int64_t row = where.all[i].row;
    for (int j = 0; j < where.per_item; ++j) rows(row, j) = j == i % where.per_item ? gradients[row] : 0;
  }
};

/// By row of an inbox of tokens, and choice.
struct keep_own_gradient {
  const std::int32_t* slots;
  matrix_view<const float> given;
  matrix_view<float> rows;

  HMOE_HOST_DEVICE void operator()(std::int64_t i) const {
    rows.data[i] = slots[i] == no_expert ? 0 : given(i / given.columns, i % given.columns);
  }
};

template <class Backend>
class direct_mover {
  using buffer_set = direct_buffers<Backend>;

 public:
  direct_mover(rank_context<Backend>& ranks, const dispatch_shape& shape, const plan_errors<Backend>& errors)
      : context_(ranks), shape_(shape), errors_(errors) {}

  /// A whole collective call along a plan that has been made.
  void perform(Backend& on, const transfer& job) {
    collective_or_throw_with_nan(context_, on, job.identity(), job.outputs(), [&] {
      if (job.way == transfer::motion::outward) send_out(on, job);
      if (job.way == transfer::motion::back) bring_back(on, job, job.rows, job.tokens, job.weighted);
      if (job.wants_weights_gradient) bring_values_back(on, job);
      if (job.outcome->refusal) fill_before_throw(on, job.outputs());
    });
  }

  void fill_packets(Backend& on, const transfer& job, const buffer_set& memory, item_addresses where,
                    const packet_layout& layout) const {
    where.halted = context_.halted();
    scatter_tokens(on, job, where, packet_places(memory.before_barrier(), layout));
  }

  /// From the packets that have arrived, or for a shared dispatch from the tokens.
  void fill_inbox(Backend& on, const transfer& job, const packet_layout& layout) const {
    const direct_plan& plan = plan_of(job);
    const call_outputs outputs = job.outputs();
    const failed_rows failure{&plan.tables.head.totals->inbox_failed, outputs.rows, outputs.row_weights};
    if (plan.path != dispatch_path::tokens)
      clear_padding(on, shape_.options, plan, outputs.rows, job.buffer->weights);
    row_places to = packet_places(buffer_set::of(plan).after_barrier(), layout);
    to.own_rows = outputs.rows.data;
    to.own_stride = outputs.rows.stride;
    to.own_values = job.buffer->weights;
    if (plan.path == dispatch_path::shared) {
      scatter_tokens(on, job, by_item(plan, plan.tables.in_inbox), to, failure);
    } else {
      scatter_rows(on, scatter_job{.where = by_item(plan, plan.tables.in_inbox),
                                   .places = to,
                                   .source = {nullptr, 0, job.wire_bytes(), 0},
                                   .sources = plan.tables.in_packet,
                                   .inbox_rows = plan.counts_on_host ? plan.host.totals->live_rows : 0,
                                   .failure = failure});
    }
    if (job.weighted) weigh_inbox(on, job, outputs.rows);
  }

 private:
  static const direct_plan& plan_of(const transfer& job) {
    return static_cast<const direct_plan&>(*job.plan);
  }

  static row_places packet_places(const region_table& regions, const packet_layout& layout) {
    return {.staging_stride = layout.item_bytes, .regions = regions, .region_offset = layout.first_row()};
  }

  item_addresses by_token(const direct_plan& plan, const address* all) const {
    return {all, plan.tokens, shape_.top_k(), context_.halted()};
  }
  item_addresses by_item(const direct_plan& plan, const address* all) const {
    return {all, plan.items, shape_.top_k(), context_.halted(),
            plan.counts_on_host ? nullptr : &plan.tables.head.totals->live_items};
  }
  item_addresses by_result(const direct_plan& plan, const address* all) const {
    const std::int64_t results = buffer_set::of(plan).most.results_per_item();
    return {all, plan.items * results, static_cast<int>(shape_.top_k() / results), context_.halted(),
            plan.counts_on_host ? nullptr : &plan.tables.head.totals->live_results};
  }

  void send_out(Backend& on, const transfer& job) {
    const direct_plan& plan = plan_of(job);
    const buffer_set& memory = buffer_set::of(plan);
    const packet_layout layout(0, job.wire_bytes());
    if (plan.path != dispatch_path::shared) {
      fill_packets(on, job, memory, by_token(plan, plan.tables.to_packets), layout);
      direct_messages(context_, on, memory, shape_.exact()).send_packets(plan, layout);
      if (memory.routes.windows) context_.barrier(on, context_.extras(), 0);
    }
    fill_inbox(on, job, layout);
  }

  void bring_back(Backend& on, const transfer& job, const any_rows& rows, const any_rows& output,
                  bool weighted) {
    const buffer_set& memory = buffer_set::of(plan_of(job));
    const element_type staged = direct_result_type(memory.most.by_choice, output.type);
    const std::int64_t at_once =
        columns_at_once(output.width, memory.routes.back_row_bytes / size_of(staged));
    for (std::int64_t first = 0; first < output.width; first += at_once) {
      const std::int64_t width = std::min(at_once, output.width - first);
      const row_places from{.staging_stride = width * size_of(staged),
                            .own_rows = rows.columns(first, width).data,
                            .own_stride = rows.stride,
                            .regions = memory.after_barrier(),
                            .region_offset = packet_header_bytes};
      sum_columns(on, job, staged,
                  {.where = by_token(plan_of(job), plan_of(job).tables.final_terms),
                   .places = from,
                   .output = output.columns(first, width),
                   .addend = job.addend.columns(first, width),
                   .weighted = weighted,
                   .wide_staging = staged != output.type,
                   .failure = {&memory.scratch().state->ranks_differ, output.bytes()}});
    }
    if (throws_verdict(on, job)) read_verdict(on, job, memory);
  }

  /// `last` is the source's own sum.
  void sum_columns(Backend& on, const transfer& job, element_type staged, const gather_job& last) {
    const direct_plan& plan = plan_of(job);
    const buffer_set& memory = buffer_set::of(plan);
    const direct_routes& routes = memory.routes;
    direct_messages messages(
        context_, on, memory, shape_.exact(),
        {last.output.width, staged, job.way == transfer::motion::back ? job.coded.format : row_format::none,
         packet_header_bytes});
    const packet_hop& network = routes.back[with_source];
    const bool relays = !routes.back[with_relay].empty();

    const pass_verdicts verdicts{.regions = memory.after_barrier(),
                                 .halted = context_.halted(),
                                 .plan = plan.tables.head.totals,
                                 .state = memory.scratch().state,
                                 .status = throws_verdict(on, job) ? nullptr : errors_.status()};
    pass_verdicts to_node = verdicts;
    to_node.regions = memory.before_barrier();
    to_node.is_first = true;
    to_node.told = routes.verdicts_told;
    pass_verdicts to_sources = verdicts;
    to_sources.heard = routes.verdicts_heard;
    to_sources.told = network.sent;
    to_sources.is_last = network.empty();
    pass_verdicts at_source = verdicts;
    at_source.heard = network.received;
    at_source.is_last = true;

    gather_job partial{.where = by_result(plan, plan.tables.in_inbox),
                       .places = last.places,
                       .output = {nullptr, 0, last.output.width, 0, staged},
                       .addend = {},
                       .weighted = last.weighted && !memory.most.by_choice,
                       .wide_staging = last.wide_staging,
                       .outputs = plan.tables.for_neighbour};
    partial.places.regions = memory.before_barrier();
    if (!routes.sums_for_neighbours) partial.where.items = 0;
    std::apply(
        [&](const auto&... barrier) {
          gather_rows(on, partial, &memory.scratch().state->finished_blocks, each(1, to_node), barrier...,
                      each(relays ? 0 : 1, to_sources), messages.open(network));
        },
        memory.barrier_steps());
    if (relays) {
      messages.send_results(plan, with_relay);
      run(on, each(1, to_sources));
    }
    if (!network.empty()) {
      partial.where = by_result(plan, plan.tables.message_terms);
      partial.places = last.places;
      partial.outputs = plan.tables.for_message;
      if (routes.sums_for_messages) gather_rows(on, partial);
      messages.send_results(plan, with_source);
      run_in_one_block(on, messages.close(network), each(1, at_source));
    }
    gather_rows(on, last);
  }

  /// With exact sizes a bad verdict is thrown. A GPU must be waited for to know it, which is not worth doing
  /// when the only one that can come is a lack of memory: that one goes to the status.
  bool throws_verdict(Backend& on, const transfer& job) const {
    if (!shape_.exact() || Backend::host_can_read) return shape_.exact();
    return (!shape_.inbox.grows || job.plan->path == dispatch_path::shared) && !on.capturing();
  }

  void read_verdict(Backend& on, const transfer& job, const buffer_set& memory) {
    on.copy(memory.read_back(), &memory.scratch().state->conclusion, sizeof(plan_verdict));
    context_.wait_for_stream(on);
    const plan_verdict& verdict = *reinterpret_cast<const plan_verdict*>(memory.read_back());
    if (verdict.failed()) job.outcome->refusal = errors_.describe(verdict);
  }

  void bring_values_back(Backend& on, const transfer& job) {
    const direct_plan& plan = plan_of(job);
    scratch_frame frame(context_.scratch());
    const matrix_view<float> rows = frame.take_matrix<float>(plan.inbox_rows, shape_.top_k());
    if (plan.path == dispatch_path::tokens) {
      run(on,
          each(rows.rows * rows.columns, keep_own_gradient{plan.tables.slots, job.choice_gradients, rows}));
    } else {
      const float* const gradients =
          job.way == transfer::motion::values_back ? job.row_gradients : job.buffer->gradients;
      run(on, each(plan.items * rows.columns,
                   spread_row_gradient{by_item(plan, plan.tables.in_inbox), gradients, rows}));
    }
    bring_back(on, job, rows_of(rows), rows_of(job.weights_gradient), false);
  }

  rank_context<Backend>& context_;
  const dispatch_shape& shape_;
  const plan_errors<Backend>& errors_;
};

}  // namespace hmoe::detail
