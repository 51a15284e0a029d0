// Counts of choices by expert, their exchange, and the bias that evens them.
#pragma once

#include <cstdint>

#include <hmoe/detail/core/choice_ids.hpp>
#include <hmoe/detail/routing/checks.hpp>
#include <hmoe/detail/routing/expert_places.hpp>
#include <hmoe/detail/routing/rank_sums.hpp>

namespace hmoe::detail {

struct count_expert {
  choice_ids ids;
  std::int32_t* counts;

  HMOE_HOST_DEVICE void operator()(std::int64_t i) const {
    const std::int32_t expert = ids.expert(i);
    if (expert >= 0) atomic_add(counts + expert, 1);
  }
};

/// Gives each rank the same number of places, so that equal blocks can be exchanged.
struct pad_by_owner {
  vector_view<const std::int32_t> counts;
  expert_places places;
  matrix_view<std::int32_t> blocks;

  HMOE_HOST_DEVICE void operator()(std::int64_t i) const {
    const std::int64_t owner = i / blocks.columns;
    const std::int64_t slot = i % blocks.columns;
    blocks.data[i] = slot < places.slots_of(owner) ? counts[places.expert(owner, slot)] : 0;
  }
};

struct copy_columns {
  matrix_view<const std::int32_t> from;
  matrix_view<std::int32_t> to;

  HMOE_HOST_DEVICE void operator()(std::int64_t i) const {
    to(i / to.columns, i % to.columns) = from(i / to.columns, i % to.columns);
  }
};

struct adjust_bias {
  const std::int32_t* loads;
  const std::int64_t* total;
  vector_view<float> bias;
  float rate;

  HMOE_HOST_DEVICE void operator()(std::int64_t e) const {
    const std::int64_t below_mean = *total - loads[e] * bias.size;
    if (below_mean != 0) bias[e] += below_mean > 0 ? rate : -rate;
  }
};

struct sum_loads {
  vector_view<const std::int32_t> loads;
  std::int64_t* total;

  HMOE_HOST_DEVICE void operator()(std::int64_t /*only*/) const {
    *total = column_sum(matrix_view{loads.data, loads.size, 1}, 0, loads.size);
  }
};

template <class Backend>
void count_choices(const any_scope<Backend>& scope, const any_ids& ids, vector_view<std::int32_t> counts) {
  Backend& backend = scope.backend();
  require_in_range("experts (the size of counts)", counts.size, 1, limits::experts);
  check_ids(backend, ids);
  check_view(backend, "counts", counts, counts.size);
  check_apart("counts", as_row(counts), "routing.ids", ids.view);
  const choice_ids list = choice_ids::of(ids.view, ids.live_tokens, counts.size);
  run(backend, each(counts.size, fill_with<std::int32_t>{counts.data, 0}),
      each(list.size(), count_expert{list, counts.data}));
  sum_over_ranks(scope, counts);
}

template <class Backend>
void send_counts_to_owners(const any_scope<Backend>& scope, const placement* table,
                           vector_view<const std::int32_t> local_expert_count,
                           matrix_view<std::int32_t> global_expert_count) {
  Backend& backend = scope.backend();
  const int ranks = scope.size();
  const std::int64_t experts = local_expert_count.size;
  require_in_range("experts (the size of local_expert_count)", experts, 1, limits::experts);
  const checked_places places(table, experts, ranks);
  places.refuse_replicas("exchange_expert_counts");
  const std::int64_t own = places.slots_of(scope.rank());
  check_view(backend, "local_expert_count", local_expert_count, experts);
  check_view(backend, "global_expert_count", global_expert_count, ranks, own);
  scratch_frame frame(backend.scratch());
  std::int64_t block = 0;
  for (int rank = 0; rank < ranks; ++rank) block = larger(block, places.slots_of(rank));
  const auto sent = frame.take<std::int32_t>(ranks * block);
  const auto received = frame.take<std::int32_t>(sent.size);
  run(backend,
      each(sent.size,
           pad_by_owner{local_expert_count, places.on_executor(backend, frame), {sent.data, ranks, block}}));
  scope.all_to_all(sent, received);
  run(backend, each(ranks * own, copy_columns{{received.data, ranks, block}, global_expert_count}));
}

template <class Backend>
void adjust_biases(const any_scope<Backend>& scope, vector_view<const std::int32_t> loads, float rate,
                   vector_view<float> bias) {
  Backend& backend = scope.backend();
  require_in_range("experts (the size of bias)", bias.size, 1, limits::experts);
  require_finite("rate", rate);
  check_view(backend, "bias", bias, bias.size);
  check_view(backend, "loads", loads, bias.size);
  scratch_frame frame(backend.scratch());
  const auto summed = frame.take<std::int32_t>(loads.size);
  std::int64_t* const total = frame.take<std::int64_t>(1).data;
  backend.copy(summed.data, loads.data, loads.size * std::int64_t{sizeof(std::int32_t)});
  sum_over_ranks(scope, summed);
  run(backend, each(1, sum_loads{summed, total}),
      each(bias.size, adjust_bias{summed.data, total, bias, rate}));
}

}  // namespace hmoe::detail
