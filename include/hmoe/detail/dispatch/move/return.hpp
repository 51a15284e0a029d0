// Brings rows back along a plan. Each rank sums its own experts' rows of a token, and each rank that passed
// the token on sums what comes back to it. So the bits do not depend on the planner, nor on how a hop's
// packets move.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <tuple>
#include <vector>

#include <hmoe/detail/dispatch/move/outward.hpp>

namespace hmoe::detail {

/// By choice: the gradient of its weight. Between ranks, an item's values travel as one row of k floats.
struct fetch_value {
  item_addresses where;
  row_places places;
  item_rows output;
  // Whether a row has all of an item's values, and not one.
  bool reads_items;
  bool writes_items;
  const std::int32_t* voided;

  HMOE_HOST_DEVICE void operator()(std::int64_t i) const {
    if (is_set(where.halted)) return;
    const auto [item, j] = split_index(i, where.per_item);
    auto* const to = reinterpret_cast<float*>(output.of(writes_items ? item : i));
    address at = where.all[i];
    if (at.target == address::merged) at = where.all[i - j + at.row];
    float value = at.target == address::failed ? failed_value() : 0;
    if (at.has_row()) value = reinterpret_cast<const float*>(places.row(at))[reads_items ? j : 0];
    if (to != nullptr) to[writes_items ? j : 0] = is_set(voided) ? failed_value() : value;
  }
};

template <class Backend>
class return_mover {
 public:
  return_mover(dispatch_parts<Backend>& parts, Backend& on, const transfer<Backend>& job)
      : parts_(parts),
        on_(on),
        job_(job),
        plan_(*job.plan),
        shape_(parts.shape),
        hops_(plan_.layout.hop_count),
        shared_(plan_.layout.planner == planner_kind::shared),
        has_verdicts_(plan_.layout.planner != planner_kind::counted),
        throws_(has_verdicts_ && throws_verdict()) {}

  void sum_rows() {
    row_places inbox = places_of(job_.rows.bytes());
    if (plan_.layout.straight()) inbox = share_rows(inbox);
    const element_type staged = shape_.returning_type(job_.tokens.type);
    const std::int64_t at_once = columns_at_once(staged);
    std::array<std::optional<gather_job>, gather_job::most_nested> by_level;
    for (std::int64_t first = 0; first < job_.tokens.width; first += at_once) {
      const std::int64_t width = std::min(at_once, job_.tokens.width - first);
      const std::int64_t coded_bytes =
          job_.coded.format == row_format::none ? 0 : coded_row_bytes(job_.coded.format, width);
      const result_coding coding{job_.coded.format, width, staged,
                                 std::max(width * size_of(staged), coded_bytes), staged != job_.tokens.type};
      walk(inbox.past(first * size_of(job_.tokens.type)), job_.tokens.columns(first, width).bytes(), coding,
           [&](int level, gather_job sums, const auto&... afterwards) {
             describe_sum(sums, level, first, coding);
             if constexpr (!Backend::windows_cross_links) nest_own_sums(sums, level, by_level);
             gather_rows(on_, sums, afterwards...);
           });
    }
    if (plan_.layout.straight()) meet_at_inboxes(parts_, on_, job_);
  }

  /// Returns the gradient of each row's weight to the choice that the row came from.
  void fetch_values() {
    const bool of_tokens = plan_.path == dispatch_path::tokens;
    const matrix_view<const float> given =
        job_.way == motion::values_back
            ? job_.row_gradients
            : matrix_view<const float>{job_.buffer->gradients, plan_.inbox_rows, 1};
    row_places inbox = places_of(bytes_of(given));
    if (plan_.layout.straight()) inbox = share_values(inbox, given);
    const std::int64_t width = shape_.k / shape_.results_per_item();
    walk(inbox, bytes_of(job_.weights_gradient), {.stride = width * std::int64_t{sizeof(float)}},
         [&](int level, const gather_job& sums, const auto&... afterwards) {
           const fetch_value fetch{sums.where,
                                   sums.places,
                                   sums.output,
                                   level == hops_ ? of_tokens : !shape_.by_choice(),
                                   level == 0 || !shape_.by_choice(),
                                   sums.failure.flag};
           run(on_, limited(each(sums.where.items * shape_.k, fetch), sums.where.live, shape_.k),
               afterwards...);
         });
    if (plan_.layout.straight()) meet_at_inboxes(parts_, on_, job_);
    run(on_, nan_if_failed(parts_.ranks, job_.outputs(), nullptr));
  }

 private:
  /// With exact sizes a bad verdict is thrown. A GPU must be waited for to know it, which is not worth doing
  /// when no bound or other rank's batch can be the cause: it then goes to the status.
  bool throws_verdict() const {
    if (!shape_.exact() || Backend::host_can_read) return shape_.exact();
    return (shape_.bounded || shared_) && !on_.capturing();
  }

  /// All, unless widening makes them more than there is room for.
  std::int64_t columns_at_once(element_type staged) const {
    constexpr std::int64_t aligned_columns = 8;  // 16 bytes of float16, for the widest moves
    const std::int64_t room = shape_.window_row_bytes / size_of(staged);
    return job_.tokens.width <= room ? job_.tokens.width : room / aligned_columns * aligned_columns;
  }

  row_places share_rows(const row_places& own) {
    if constexpr (!Backend::windows_cross_links) {
      const matrix_view<std::byte> buffer{job_.buffer->rows, plan_.inbox_rows, job_.wire_bytes()};
      if (own.own_rows != buffer.data || own.own_stride != buffer.stride)
        copy_blocks(on_, plan_.inbox_rows, buffer.columns,
                    live_row{plan_.live_rows, job_.rows.bytes(), buffer});
    }
    return meet_at_inboxes(parts_, on_, job_, own);
  }

  row_places share_values(const row_places& own, matrix_view<const float> given) {
    if (given.data != job_.buffer->gradients)
      on_.copy(job_.buffer->gradients, given.data, given.rows * given.stride * sizeof(float));
    row_places all = meet_at_inboxes(parts_, on_, job_, own);
    all.offset = parts_.memory.inboxes(&plan_)->layout().gradients_offset();
    all.stride = sizeof(float);
    return all;
  }

  void describe_sum(gather_job& sums, int level, std::int64_t first_column,
                    const result_coding& coding) const {
    const bool wide = coding.type != job_.tokens.type;
    sums.width = coding.width;
    sums.type = job_.tokens.type;
    sums.first_wide = wide && level < hops_ ? 0 : gather_job::none_wide;
    sums.wide_output = wide && level > 0;
    sums.weighted = job_.weighted && level == (shape_.by_choice() ? 0 : hops_);
    sums.by_target = plan_.layout.straight() && level == hops_ && !shape_.by_choice();
    sums.signals = &parts_.ledger.words()->signals;
    if (level == 0 && job_.addend.data != nullptr) {
      sums.addend = job_.addend.columns(first_column, coding.width);
      sums.addend.data += first_token_ * sums.addend.stride;
    }
    if (level == 0 || !shape_.by_choice()) return;
    // Each choice's row passes on by itself.
    sums.where.items *= shape_.k;
    sums.where.per_live = shape_.k;
    sums.where.per_item = 1;
  }

  void nest_own_sums(gather_job& sums, int level, std::span<std::optional<gather_job>> by_level) const {
    static_assert(most_stages < gather_job::most_nested);
    if (shared_ || shape_.by_choice()) return;
    const std::vector<hop>& hops = plan_.layout.way->hops;
    if (level < hops_ && by_level[level + 1]) {
      const std::int32_t own = hops[level].own_downstream;
      const bool from_zero =
          plan_.layout.hops[level].spaced && plan_.layout.hops[level].kind == hop_kind::messages;
      sums.inner = &*by_level[level + 1];
      sums.inner_first = {own, from_zero ? 0 : plan_.host.sent.results(level)[own]};
    }
    if (level == 0 || hops[level - 1].own_upstream == no_peer) return;
    sums.first_left_out = plan_.host.arrived.items(level - 1)[hops[level - 1].own_upstream];
    sums.end_left_out = plan_.host.arrived.items(level - 1)[hops[level - 1].own_upstream + 1];
    by_level[level] = sums;
  }

  /// Calls `sum(level, job, steps...)` for each level from the last, with the job's addresses filled in, and
  /// makes the hops in between. A shared batch goes a room's worth of tokens at a time.
  template <class Sum>
  void walk(const row_places& inbox, matrix_view<std::byte> output, const result_coding& coding,
            const Sum& sum) {
    const packet_form form{
        .back = true, .prefix_bytes = has_verdicts_ ? packet_header_bytes : 0, .row_bytes = coding.stride};
    const std::int64_t at_once = shared_ ? std::max<std::int64_t>(plan_.layout.room.tokens, 1) : INT32_MAX;
    for (first_token_ = 0; (first_token_ == 0 || first_token_ < plan_.tokens) && !refused_;
         first_token_ += at_once) {
      row_places from = inbox;
      for (int level = hops_; level > 0; --level) {
        const hop_areas areas(parts_, plan_, level - 1, form);
        gather_job sums = level_job(level, at_once, from);
        sums.output = item_rows{areas.rows(access::writing),
                                plan_.levels[level].returns + first_token_ * shape_.results_per_item()};
        cross(areas, coding, [&](const auto&... afterwards) { sum(level, sums, afterwards...); });
        from = areas.rows(access::reading);
      }
      gather_job last = level_job(0, at_once, from);
      const matrix_view<std::byte> part = output.slice(first_token_, last.where.items);
      last.output = item_rows{places_of(part)};
      last.failure = failed_rows{shared_ ? &parts_.ledger.words()->returned.voided : nullptr, part};
      sum(0, last);
      if (throws_ && first_token_ == 0) read_verdict();
    }
  }

  gather_job level_job(int index, std::int64_t at_once, const row_places& from) const {
    const plan_level& level = plan_.levels[index];
    const item_addresses where{level.terms + first_token_ * shape_.k,
                               std::min(level.items - first_token_, at_once), shape_.k, parts_.ranks.halted(),
                               level.live};
    return {.where = where, .places = from, .output = {}};
  }

  /// `write(steps...)` fills the hop's packets, and then does the steps.
  template <class Write>
  void cross(const hop_areas<Backend>& areas, const result_coding& coding, const Write& write) {
    const bool open = shared_ && shape_.exact() && !on_.capturing();
    const message_sizes sizes = open                         ? message_sizes::headers
                                : shape_.exact() && !shared_ ? message_sizes::counts
                                                             : message_sizes::padded;
    hop_messages messages(areas, on_, sizes, coding, job_.coder);
    ledger_words* const words = parts_.ledger.words();
    const own_prints prints{plan_.head.totals,
                            shared_ ? static_cast<std::uint32_t>(job_.description().tag()) : 0};
    const auto peers = [&](access use) { return has_verdicts_ ? std::ssize(areas.peers(use)) : 0; };
    const bool one_packet = areas.peers().spreads && areas.by_messages();
    const auto tell =
        few(one_packet ? std::min<std::int64_t>(peers(access::writing), 1) : peers(access::writing),
            tell_verdict{areas.headers(access::writing), prints, &words->returned, areas.index() + 1 == hops_,
                         parts_.ranks.peers().tag(), parts_.ranks.rank(),
                         open && areas.by_messages() ? plan_.head.arrived.of_hop(areas.index()) : nullptr,
                         messages.network_stride(), parts_.ranks.halted()});
    const auto hear = [&](bool now) {
      return std::tuple(
          few(now ? peers(access::reading) : 0,
              hear_verdict{areas.headers(access::reading), prints, &words->returned, shared_,
                           parts_.ranks.halted()}),
          few(now && has_verdicts_ && areas.index() == 0 ? 1 : 0,
              conclude_verdict{plan_.head.totals, words,
                               throws_ || job_.outcome->refusal ? nullptr : parts_.errors.status(),
                               parts_.ranks.halted()}));
    };
    std::apply(write, std::tuple_cat(std::tuple(meanwhile(tell), messages.open()), areas.barrier_steps(),
                                     hear(!areas.by_messages())));
    if (!areas.by_messages()) return;
    messages.exchange();
    run_all(on_, std::tuple(messages.close()), hear(true));
  }

  void read_verdict() {
    on_.copy(parts_.ledger.read_back(), &parts_.ledger.words()->conclusion, sizeof(plan_verdict));
    parts_.ranks.wait_for_stream(on_);
    const plan_verdict verdict = *reinterpret_cast<const plan_verdict*>(parts_.ledger.read_back());
    refused_ = verdict.found.is_failure();
    if (refused_) {
      const auto tag = static_cast<std::int32_t>(plan_.host.totals->prints.words[batch_prints::tag]);
      job_.outcome->refusal =
          parts_.errors.describe_together(verdict, job_.outcome->refusal, tag, plan_.tokens);
    }
  }

  dispatch_parts<Backend>& parts_;
  Backend& on_;
  const transfer<Backend>& job_;
  const plan_storage& plan_;
  const dispatch_shape& shape_;
  int hops_;
  bool shared_;
  bool has_verdicts_;
  bool throws_;
  bool refused_ = false;
  std::int64_t first_token_ = 0;
};

}  // namespace hmoe::detail
