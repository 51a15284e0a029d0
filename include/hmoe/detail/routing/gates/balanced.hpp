// The balanced gate: gathers every rank's logits, and assigns them as integers.
#pragma once

#include <cstdint>

#include <hmoe/detail/routing/assignment.hpp>
#include <hmoe/detail/routing/gate_parts.hpp>
#include <hmoe/routing/gates/balanced.hpp>

namespace hmoe::detail {

struct one_if_real {
  gate_call call;
  HMOE_HOST_DEVICE std::int32_t operator()(std::int64_t token) const { return call.is_real(token) ? 1 : 0; }
};

struct pack_real_logits {
  gate_call call;
  const std::int32_t* places;
  float* packed;

  HMOE_HOST_DEVICE void operator()(std::int64_t i) const {
    const std::int64_t token = i / call.experts;
    const std::int64_t e = i % call.experts;
    if (call.is_real(token))
      packed[std::int64_t{places[token]} * call.experts + e] = call.logits.read(token, e);
  }
};

/// A failed exchange leaves no tokens to assign.
struct count_if_gathered {
  const std::int32_t* counts;
  HMOE_HOST_DEVICE std::int32_t operator()(std::int64_t rank) const { return larger(counts[rank], 0); }
};

/// Closes the gaps between the ranks' rows.
struct join_scores {
  matrix_view<float> of_ranks;
  const std::int32_t* first_tokens;
  std::int64_t experts;
  const exponent_range* range;
  std::int64_t* scores;

  HMOE_HOST_DEVICE void operator()(std::int64_t i) const {
    const std::int64_t rank = i / of_ranks.columns;
    const std::int64_t place = first_tokens[rank] * experts + i % of_ranks.columns;
    if (place < first_tokens[rank + 1] * experts)
      scores[place] = integer_score(of_ranks.data[i], range->scale());
  }
};

struct write_assignment {
  gate_call call;
  const std::int32_t* places;
  const std::int32_t* first_token;
  const std::int32_t* expert_of;
  exchange_check check;

  HMOE_HOST_DEVICE void operator()(std::int64_t token) const {
    if (!call.is_real(token)) {
      call.write(token, 0, no_expert, 0.0F);
    } else if (check.failed()) {
      call.write(token, 0, 0, float_nan);
    } else {
      const std::int32_t id = expert_of[*first_token + places[token]];
      call.write(token, 0, id, call.has_nan_logit(token) ? +float_nan : sigmoid(call.logits.read(token, id)));
    }
  }
};

template <class Backend>
void route_gate(const any_scope<Backend>& scope, const gates::balanced& gate, const gate_call& call) {
  Backend& backend = scope.backend();
  const int ranks = scope.size();
  require_k(call, "balanced", 1);
  require_in_range("experts, for the balanced gate,", call.experts, 1, most_assigned_experts);
  const std::int64_t bound = ranks == 1 ? call.tokens() : gate.max_tokens;
  require_in_range("the balanced gate's max_tokens", bound, call.tokens(), limits::rows / ranks);

  scratch_frame frame(backend.scratch());
  const auto places = frame.take<std::int32_t>(call.tokens() + 1);
  const auto packed = frame.take<float>(bound * call.experts);
  const auto scores =
      frame.take<std::int64_t>(packed.size * ranks, "the balanced gate's scores: lower max_tokens");
  std::int32_t* const first_tokens = frame.take<std::int32_t>(ranks + 1).data;
  clear(backend, packed);
  run(backend, scan(call.tokens(), one_if_real{call}, places.data));
  run(backend, each(call.tokens() * call.experts, pack_real_logits{call, places.data, packed.data}));
  const matrix_view<float> gathered = gather_ranks(scope, frame, packed);
  // Last, so that the counts tell whether either exchange failed.
  const std::int32_t* const counts = gather_ranks(scope, frame, places.slice(call.tokens(), 1)).data;
  run(backend, scan(ranks, count_if_gathered{counts}, first_tokens));
  exponent_range* const range = frame.take<exponent_range>(1).data;
  run(backend, each(1, fill_with<exponent_range>{range, {}}));
  run(backend,
      each(bound * ranks, widen_exponent_range{{gathered.data, bound * ranks, call.experts}, range}));
  run(backend, each(scores.size, join_scores{gathered, first_tokens, call.experts, range, scores.data}));
  const std::int32_t* const expert_of =
      assign_evenly(backend, frame, scores.data, first_tokens + ranks, bound * ranks, call.experts);
  run(backend,
      each(call.tokens(),
           write_assignment{
               call, places.data, first_tokens + scope.rank(), expert_of, {.last_gathered = counts}}));
}

template <class Backend>
void differentiate_gate(Backend& backend, const gates::balanced& /*gate*/, const gradient_call& call) {
  require_k(call, "balanced", 1);
  differentiate_with(backend, weigh_given_ids{{score_function::sigmoid}}, call);
}

}  // namespace hmoe::detail
