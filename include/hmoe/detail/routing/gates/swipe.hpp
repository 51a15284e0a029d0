// The SWIPE gate: a top k, whose choices past a rank's budget go to ranks with room.
#pragma once

#include <cstdint>

#include <hmoe/detail/core/choice_ids.hpp>
#include <hmoe/detail/routing/expert_places.hpp>
#include <hmoe/detail/routing/gates/top_k.hpp>
#include <hmoe/routing/gates/swipe.hpp>

namespace hmoe::detail {

/// By rank.
struct note_owner {
  expert_places places;
  std::int32_t* owners;  // by expert

  HMOE_HOST_DEVICE void operator()(std::int64_t rank) const {
    for (std::int64_t slot = 0; slot < places.slots_of(rank); ++slot)
      owners[places.expert(rank, slot)] = static_cast<std::int32_t>(rank);
  }
};

/// A choice's round and destination, as one key.
struct swipe_request {
  choice_ids list;
  std::int32_t ranks;
  const std::int32_t* owners;

  HMOE_HOST_DEVICE std::int32_t operator()(std::int64_t i) const {
    const std::int32_t expert = list.expert(i);
    return expert < 0 ? -1 : list.choice_of(i) * ranks + owners[expert];
  }
};

/// What a destination does in one round.
struct swipe_grant {
  std::int64_t granted;  ///< To this rank. If negative, that many of earlier ranks' rows were rejected.
  std::int64_t room;     ///< Left after all requests.
};

struct grant_requests {
  matrix_view<std::int32_t> requests;  ///< `[source, round * ranks + destination]`
  int rank;
  swipe_grant* grants;

  HMOE_HOST_DEVICE void operator()(std::int64_t key) const {
    std::int64_t budget = 0;  // the destination's own first choices, one per real token
    for (std::int64_t to = 0; to < requests.rows; ++to) budget += requests(key % requests.rows, to);
    grants[key] = {budget - column_sum(requests, key, rank),
                   larger<std::int64_t>(budget - column_sum(requests, key, requests.rows), 0)};
  }
};

struct round_if_rejected {
  swipe_request request;
  const std::int32_t* ordinals;
  const swipe_grant* grants;

  HMOE_HOST_DEVICE std::int32_t operator()(std::int64_t i) const {
    const std::int32_t key = request(i);
    return key >= 0 && ordinals[i] >= grants[key].granted ? request.list.choice_of(i) : -1;
  }
};

struct reroute_rejected {
  round_if_rejected rejected;
  const std::int32_t* ordinals;
  expert_places places;
  matrix_view<std::int32_t> ids;

  HMOE_HOST_DEVICE void operator()(std::int64_t i) const {
    const std::int32_t round = rejected(i);
    if (round < 0) return;
    const auto& [list, ranks, owners] = rejected.request;
    const swipe_grant* const grants = rejected.grants + round * ranks;
    std::int64_t place = ordinals[i];
    for (int to = 0; to < ranks; ++to) place -= smaller<std::int64_t>(grants[to].granted, 0);
    int owner = 0;
    for (; owner + 1 < ranks && place >= grants[owner].room; ++owner) place -= grants[owner].room;
    ids(list.token_of(i), round) = places.expert(owner, round % places.slots_of(owner));
  }
};

template <class Backend>
void route_gate(const any_scope<Backend>& scope, const gates::swipe& gate, const gate_call& call) {
  Backend& backend = scope.backend();
  const int ranks = scope.size();
  require(call.experts >= ranks, "the SWIPE gate needs an expert on each of the ", ranks,
          " ranks, but there are only ", call.experts, ".");
  const checked_places table(gate.placement, call.experts, ranks);
  table.refuse_replicas("the SWIPE gate");
  for (int rank = 0; rank < ranks; ++rank)
    require(table.slots_of(rank) > 0, "the SWIPE gate needs an expert on each rank, but rank ", rank,
            " has none.");
  route_gate(scope, gates::top_k{.score = score_function::softmax_of_top_k}, call);
  if (ranks == 1) return;

  scratch_frame frame(backend.scratch());
  const expert_places places = table.on_executor(backend, frame);
  std::int32_t* const owners = frame.take<std::int32_t>(call.experts).data;
  const swipe_request request{choice_ids::of(call.choices.ids, call.choices.live_tokens, call.experts), ranks,
                              owners};
  const std::int64_t choices = request.list.size();
  const auto counts = frame.take<std::int32_t>(call.k() * ranks);
  std::int32_t* const requested = frame.take<std::int32_t>(choices).data;
  std::int32_t* const rerouted = frame.take<std::int32_t>(choices).data;
  swipe_grant* const grants = frame.take<swipe_grant>(counts.size).data;
  run(backend, each(ranks, note_owner{places, owners}),
      rank_keys(choices, call.k() * ranks, request, requested, counts.data));
  const matrix_view<std::int32_t> requests = gather_ranks(scope, frame, counts);
  run(backend, each(counts.size, grant_requests{requests, scope.rank(), grants}));
  const round_if_rejected rejected{request, requested, grants};
  run(backend, rank_keys(choices, call.k(), rejected, rerouted, frame.take<std::int32_t>(call.k()).data));
  run(backend, each(choices, reroute_rejected{rejected, rerouted, places, call.choices.ids}));
  choose_with(scope, weigh_given_ids{by_softmax_of_picks(), {.last_gathered = requests.data}}, call);
}

template <class Backend>
void differentiate_gate(Backend& backend, const gates::swipe& /*gate*/, const gradient_call& call) {
  differentiate_final_choices(backend, "SWIPE", call);
}

}  // namespace hmoe::detail
