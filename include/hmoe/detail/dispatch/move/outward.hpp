// Moves rows out along a plan, level by level, into the inboxes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <tuple>
#include <type_traits>

#include <hmoe/detail/dispatch/move/hop_messages.hpp>
#include <hmoe/detail/dispatch/move/inbox_rows.hpp>
#include <hmoe/detail/dispatch/move/verdicts.hpp>

namespace hmoe::detail {

/// The barrier of a straight hop. Before rows move, it says "my buffer is ready, and is this one"; after, "I
/// have finished with yours". Gives the neighbours' buffers.
template <class Backend>
row_places meet_at_inboxes(dispatch_parts<Backend>& parts, Backend& on, const transfer<Backend>& job,
                           row_places own = {}) {
  const auto pool = parts.memory.inboxes(job.plan);
  own.windows.starts = parts.ranks.barrier(on, pool->bases(), job.buffer->offset);
  own.offset = pool->layout().rows_offset();
  own.stride = job.wire_bytes();
  own.self = parts.routes.roles.lane;
  return own;
}

template <class Backend>
class outward_mover {
 public:
  outward_mover(dispatch_parts<Backend>& parts, Backend& on, const transfer<Backend>& job)
      : parts_(parts), on_(on), job_(job), plan_(*job.plan) {}

  /// Along a plan that has been made.
  void send() {
    const packet_form form{.row_bytes = job_.wire_bytes()};
    if (plan_.layout.planner == planner_kind::shared) {
      run_all(on_, sampling_steps());
      return fill_inbox(form);
    }
    for (int index = 0; index < plan_.layout.hop_count; ++index) {
      const hop_areas areas(parts_, plan_, index, form);
      std::apply([&](const auto&... barrier) { fill_packets(areas, form, addresses_ready{}, barrier...); },
                 areas.barrier_steps());
      if (areas.by_messages())
        hop_messages(areas, on_, parts_.shape.exact() ? message_sizes::counts : message_sizes::padded)
            .exchange();
    }
    fill_inbox(form);
  }

  /// `arrived` is the form of the packets that brought the level's items.
  template <class Prepare, class... Steps>
  void fill_packets(const hop_areas<Backend>& areas, const packet_form& arrived, const Prepare& prepare,
                    const Steps&... afterwards) {
    scatter(areas.index(), arrived, {.places = areas.rows(access::writing)}, prepare, afterwards...);
  }

  template <class Prepare = addresses_ready>
  void fill_inbox(const packet_form& arrived, const Prepare& prepare = {}) {
    const call_outputs outputs = job_.outputs();
    const bool straight = plan_.layout.straight();
    const matrix_view<std::byte> own =
        straight ? matrix_view{job_.buffer->rows, plan_.inbox_rows, job_.wire_bytes()} : outputs.rows;
    if (plan_.path != dispatch_path::tokens)
      clear_padding(on_, parts_.shape.options, plan_, own, job_.buffer->weights);
    scatter_job last{.places = places_of(own)};
    last.places.own_values = job_.buffer->weights;
    const std::int32_t* const failed = &plan_.head.totals->inbox_failed;
    if (straight) {
      last.places = meet_at_inboxes(parts_, on_, job_, last.places);
    } else {
      last.failure = failed_rows{failed, own, outputs.row_weights};
      last.rows_written = plan_.counts_on_host ? plan_.host.totals->live_rows : 0;
    }
    scatter(plan_.layout.hop_count, arrived, last, prepare);
    if (straight) meet_at_inboxes(parts_, on_, job_);
    if (job_.weighted) weigh_inbox(on_, job_, own);
    if (straight) finish_straight(own, outputs, failed);
  }

  /// For a shared batch: notes what this call's tokens are.
  auto sampling_steps() const {
    std::uint32_t* const print =
        &plan_.head.totals->prints.words[job_.what == operation::combine_backward ? batch_prints::gradients
                                                                                  : batch_prints::values];
    const sample_tokens sample{job_.sent_rows(),      job_.coded.scales, as_bytes(job_.coded.row_scales),
                               plan_.levels[0].terms, parts_.shape.k,    print};
    return std::tuple(few(1, fill_with<std::uint32_t>{print, 0}), each(plan_.tokens, sample));
  }

 private:
  /// Only a backend whose windows are plain memory makes straight plans.
  void finish_straight(matrix_view<std::byte> own, const call_outputs& outputs, const std::int32_t* failed) {
    if constexpr (!Backend::windows_cross_links) {
      if (job_.into_own_rows())
        copy_blocks(on_, plan_.inbox_rows, own.columns, live_row{plan_.live_rows, own, outputs.rows});
      run(on_, nan_if_failed(parts_.ranks, outputs, failed));
    }
  }

  template <class Prepare, class... Steps>
  void scatter(int index, const packet_form& arrived, scatter_job rows, const Prepare& prepare,
               const Steps&... afterwards) {
    const plan_level& level = plan_.levels[index];
    rows.where = {level.onward, level.items, parts_.shape.k, parts_.ranks.halted(), level.live};
    rows.bytes = job_.wire_bytes();
    rows.signals = &parts_.ledger.words()->signals;
    if constexpr (!std::is_same_v<Prepare, addresses_ready>)
      prepare.list_tables(rows.tables, parts_.shape.ranks, parts_.routes.most_peers);
    const bool of_tokens = index == 0 || plan_.layout.planner == planner_kind::shared;
    if (!of_tokens || job_.form == coding::plain) {
      rows.source = of_tokens ? item_rows{places_of(job_.tokens.bytes())} : arrived_rows(index - 1, arrived);
      if (index == 0 && tokens_stay()) rows.left_out = plan_.layout.way->hops[0].own_downstream;
      return scatter_rows(on_, rows, prepare, afterwards...);
    }
    prepare_addresses(on_, rows.where, prepare);
    scatter_coded(rows);
    if constexpr (sizeof...(Steps) > 0) run(on_, afterwards...);
  }

  /// Plain tokens need no copy in a rank's first message to itself.
  bool tokens_stay() const {
    return job_.form == coding::plain && plan_.layout.planner != planner_kind::shared &&
           plan_.layout.hop_count > 0 && plan_.layout.hops[0].kind == hop_kind::messages &&
           plan_.layout.way->hops[0].own_downstream != no_peer;
  }

  item_rows arrived_rows(int hop, const packet_form& form) const {
    item_rows rows{hop_areas(parts_, plan_, hop, form).rows(access::reading), plan_.levels[hop + 1].sources,
                   hop == 0 && tokens_stay()};
    if (!rows.own_are_tokens) return rows;
    rows.places.self = plan_.layout.way->hops[0].own_upstream;
    rows.places.own_rows = job_.tokens.data;
    rows.places.own_stride = job_.tokens.stride;
    return rows;
  }

  void scatter_coded(const scatter_job& whole) {
    if (job_.form == coding::quantize) {
      return job_.coder->quantize(on_, {whole.where, whole.places, job_.tokens, job_.coded.format,
                                        job_.largest_magnitude, whole.failure});
    }
    const auto scatter_part = [&](matrix_view<const std::byte> source, std::int64_t offset) {
      scatter_job part = whole;
      part.places = whole.places.past(offset);
      part.source = item_rows{places_of(source)};
      part.bytes = source.columns;
      scatter_rows(on_, part);
    };
    scatter_part(job_.coded.codes, 0);
    if (job_.layout.scale_bytes > 0) scatter_part(job_.coded.scales, job_.layout.scales_offset());
    if (job_.layout.row_scales > 0)
      scatter_part(as_bytes(job_.coded.row_scales), job_.layout.row_scales_offset());
  }

  dispatch_parts<Backend>& parts_;
  Backend& on_;
  const transfer<Backend>& job_;
  const plan_storage& plan_;
};

}  // namespace hmoe::detail
