/// @file
/// How many choices each expert has, and what follows from that.
#pragma once

#include <cstdint>
#include <type_traits>

#include <hmoe/detail/routing/call.hpp>
#include <hmoe/routing/scope.hpp>

namespace hmoe {
namespace detail {

/// The choices of a routing as one list, token by token.
template <class Id>
struct listed_ids {
  matrix_view<const Id> ids;
  const std::int32_t* live_tokens;
  std::int32_t experts;

  HMOE_HOST_DEVICE std::int64_t size() const { return ids.rows * ids.columns; }
  // Choices are numbered within 32 bits, where dividing is much cheaper.
  HMOE_HOST_DEVICE std::int32_t token_of(std::int64_t i) const {
    return static_cast<std::int32_t>(i) / static_cast<std::int32_t>(ids.columns);
  }
  HMOE_HOST_DEVICE std::int32_t choice_of(std::int64_t i) const {
    return static_cast<std::int32_t>(i) % static_cast<std::int32_t>(ids.columns);
  }

  /// The expert, or `no_expert` for padding and for an id out of range.
  HMOE_HOST_DEVICE std::int32_t operator()(std::int64_t i) const {
    if (live_tokens != nullptr && token_of(i) >= *live_tokens) return no_expert;
    const Id id = ids(token_of(i), choice_of(i));
    return id >= 0 && id < experts ? static_cast<std::int32_t>(id) : no_expert;
  }
};

template <class Id>
listed_ids<std::remove_const_t<Id>> list_choices(const basic_routing<Id>& choices, std::int64_t experts) {
  return {{choices.ids.data, choices.ids.rows, choices.ids.columns, choices.ids.stride},
          choices.live_tokens,
          static_cast<std::int32_t>(experts)};
}

template <class Key>
struct count_key {
  Key key;
  std::int32_t* counts;

  HMOE_HOST_DEVICE void operator()(std::int64_t i) const {
    const std::int32_t bin = key(i);
    if (bin >= 0) atomic_add(counts + bin, 1);
  }
};

/// Gives each rank the same number of places, so that equal blocks can be exchanged.
struct pad_by_owner {
  vector_view<const std::int32_t> counts;
  matrix_view<std::int32_t> blocks;

  HMOE_HOST_DEVICE void operator()(std::int64_t i) const {
    const std::int64_t owner = i / blocks.columns;
    const std::int64_t expert = run_start(counts.size, blocks.rows, owner) + i % blocks.columns;
    blocks.data[i] = expert < run_start(counts.size, blocks.rows, owner + 1) ? counts[expert] : 0;
  }
};

struct copy_columns {
  matrix_view<const std::int32_t> from;
  matrix_view<std::int32_t> to;

  HMOE_HOST_DEVICE void operator()(std::int64_t i) const {
    to(i / to.columns, i % to.columns) = from(i / to.columns, i % to.columns);
  }
};

struct nudge_bias {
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

}  // namespace detail

/// Writes each expert's number of choices to `counts`, whose size is the number of experts. Ids out of range
/// are not counted. With a communicator it is collective, and sums over the ranks. Does not wait for a GPU.
template <routing_scope Scope, class Id>
void count_experts(Scope&& scope, const basic_routing<Id>& choices, vector_view<std::int32_t> counts) {
  using namespace detail;
  auto& backend = backend_in(scope);
  require_in_range("experts (the size of counts)", counts.size, 1, limits::experts);
  check_ids(backend, choices);
  check_view(backend, "counts", counts, counts.size);
  check_apart("counts", as_row(counts), "routing.ids", choices.ids);
  const auto list = list_choices(choices, counts.size);
  run(backend, each(counts.size, fill_with<std::int32_t>{counts.data, 0}),
      each(list.size(), count_key<std::remove_const_t<decltype(list)>>{list, counts.data}));
  sum_over_ranks(scope, counts);
}

/// FastMoE's exchange of counts. `local_expert_count` is this rank's `count_experts`; `global_expert_count`,
/// `[ranks, this rank's experts]`, becomes the rows that each rank sends to each of them. Experts are placed
/// as by `placement::even`. Collective; does not wait for a GPU.
template <routing_scope Communicator>
  requires detail::is_collective<Communicator>
void exchange_expert_counts(Communicator&& ranks, vector_view<const std::int32_t> local_expert_count,
                            matrix_view<std::int32_t> global_expert_count) {
  using namespace detail;
  auto& backend = backend_in(ranks);
  const std::int64_t experts = local_expert_count.size;
  require_in_range("experts (the size of local_expert_count)", experts, 1, limits::experts);
  const std::int64_t own =
      run_start(experts, ranks.size(), ranks.rank() + 1) - run_start(experts, ranks.size(), ranks.rank());
  check_view(backend, "local_expert_count", local_expert_count, experts);
  check_view(backend, "global_expert_count", global_expert_count, ranks.size(), own);
  scratch_frame frame(backend.scratch());
  const std::int64_t block = ceil_div(experts, ranks.size());
  const auto sent = frame.take<std::int32_t>(ranks.size() * block);
  const auto received = frame.take<std::int32_t>(sent.size);
  run(backend, each(sent.size, pad_by_owner{local_expert_count, {sent.data, ranks.size(), block}}));
  ranks.all_to_all(sent, received);
  run(backend,
      each(ranks.size() * own, copy_columns{{received.data, ranks.size(), block}, global_expert_count}));
}

/// DeepSeek-V3's balancing: adds `rate * sign(mean load - load)` to each expert's bias. With a communicator
/// it is collective, and first sums the ranks' own `loads`. Does not wait for a GPU.
template <routing_scope Scope>
void update_bias(Scope&& scope, vector_view<const std::int32_t> loads, float rate, vector_view<float> bias) {
  using namespace detail;
  auto& backend = backend_in(scope);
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
      each(bias.size, nudge_bias{summed.data, total, bias, rate}));
}

}  // namespace hmoe
