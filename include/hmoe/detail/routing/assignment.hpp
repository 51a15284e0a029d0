// Assigns tokens to experts in equal shares, with the largest total score.
//
// As in an auction, experts have prices and every token sits where score less price is largest; once the
// shares are even, that proves the total optimal. A few rounds over all tokens at once bring the prices
// close; where they fail to, the exact prices of a sample do. Then each token too many is passed along the
// cheapest chain of moves to an expert with room, and prices rise just enough to keep the proof. Scores are
// integers, so nothing depends on rounding or on the order of work.
#pragma once

#include <cstdint>

#include <hmoe/detail/core/memory.hpp>
#include <hmoe/detail/core/steps.hpp>
#include <hmoe/detail/routing/even_out.hpp>
#include <hmoe/detail/routing/integer_scores.hpp>

namespace hmoe::detail {

/// The table of moves has an entry for each pair of experts: 64 MiB at this size.
inline constexpr std::int64_t most_assigned_experts = 4096;

/// Starts from a sample's mean score, under which equal tokens tie everywhere, with a step to suit its
/// spread.
struct initial_prices {
  assignment state;

  HMOE_HOST_DEVICE void operator()(std::int64_t e) const {
    constexpr std::int64_t most_samples = 64;
    // Masked logits must not set the scale.
    constexpr std::int64_t outlier = std::int64_t{1} << (usual_exponents + score_fraction_bits);
    const std::int64_t samples = smaller<std::int64_t>(*state.tokens, +most_samples);
    const auto sample = [&](std::int64_t i) {
      return smaller(larger(state.score(i * *state.tokens / samples, e), -outlier), +outlier);
    };
    state.nodes[e] = {};
    if (samples == 0) return;
    std::int64_t sum = 0;
    std::int64_t spread = 0;
    for (std::int64_t i = 0; i < samples; ++i) sum += sample(i);
    for (std::int64_t i = 0; i < samples; ++i) spread += larger<std::int64_t>(sample(i) - sum / samples, 0);
    state.nodes[e].price = sum / samples;
    state.nodes[e].step = spread / samples;
  }
};

struct choose_at_prices {
  assignment state;

  HMOE_HOST_DEVICE void operator()(std::int64_t token) const {
    if (token >= *state.tokens) return;
    // Each token starts looking at another expert, so that ties spread evenly.
    std::int32_t e = static_cast<std::int32_t>(token) % state.experts;
    std::int32_t best = e;
    std::int64_t best_gain = INT64_MIN;
    for (std::int32_t seen = 0; seen < state.experts; ++seen, e = e + 1 == state.experts ? 0 : e + 1) {
      const std::int64_t gain = state.score(token, e) - state.nodes[e].price;
      best = gain > best_gain ? e : best;
      best_gain = larger(best_gain, gain);
    }
    state.expert_of[token] = best;
    atomic_add(&state.nodes[best].tokens, 1);
  }
};

/// Moves a price against its expert's excess, in steps that grow until they overshoot and then halve.
struct adjust_price {
  assignment state;

  HMOE_HOST_DEVICE void operator()(std::int64_t e) const {
    assignment_node& node = state.nodes[e];
    const std::int64_t excess = std::int64_t{node.tokens} * state.experts - *state.tokens;
    node.tokens = 0;
    if (excess > -state.experts && excess < state.experts) return;
    node.step = (excess > 0) == (node.step > 0) ? node.step + node.step / 8 : -node.step / 2;
    node.price += node.step;
  }
};

/// The sample has one of each run of this many tokens.
inline constexpr std::int32_t sample_run = 8;

/// Both are 0 if the prices are already as good as a sample's.
struct repricing {
  std::int32_t sampled;
  std::int32_t reassigned;
};

struct decide_repricing {
  assignment state;
  repricing* work;

  HMOE_HOST_DEVICE void operator()(std::int64_t /*only*/) const {
    const std::int64_t tokens = *state.tokens;
    std::int64_t excess = 0;
    for (std::int32_t e = 0; e < state.experts; ++e)
      excess += larger<std::int64_t>(state.nodes[e].tokens - ceil_div(tokens, state.experts), 0);
    // By chance, a sample's prices leave about sqrt(tokens * experts) tokens too many.
    const bool poor = excess * excess > 2 * tokens * state.experts && tokens / sample_run >= state.experts;
    *work = poor ? repricing{*state.tokens / sample_run, *state.tokens} : repricing{};
  }
};

struct copy_sample {
  assignment state;
  const repricing* work;
  std::int64_t* scores;

  HMOE_HOST_DEVICE void operator()(std::int64_t i) const {
    if (i >= work->sampled) return;
    // Hashed, so that a period in the batch does not skew the sample.
    const std::int64_t token = i * sample_run + static_cast<std::int64_t>(mix(0, i) % sample_run);
    for (std::int32_t e = 0; e < state.experts; ++e) scores[i * state.experts + e] = state.score(token, e);
  }
};

/// Keeps only the price, before tokens are assigned afresh.
struct empty_expert {
  assignment state;

  HMOE_HOST_DEVICE void operator()(std::int64_t e) const {
    if (*state.tokens == 0) return;
    state.nodes[e].tokens = 0;
    state.nodes[e].has_extra = false;
  }
};

/// The rounds move each price alone, which gets nowhere when the prices hang together, as for logits of low
/// rank. The same steps run either way, so that the host need not know.
template <class Backend>
void reprice_by_sample(Backend& backend, const assignment& state, std::int64_t most_tokens) {
  const std::int64_t most_sampled = most_tokens / sample_run;
  if (most_sampled < state.experts) return;  // `decide_repricing` would decline
  scratch_frame frame(backend.scratch());
  repricing* const work = frame.take<repricing>(1).data;
  std::int64_t* const scores = frame.take<std::int64_t>(most_sampled * state.experts).data;
  const assignment sample{scores, &work->sampled, state.experts, state.expert_of, state.nodes};
  const assignment all{state.scores, &work->reassigned, state.experts, state.expert_of, state.nodes};
  run(backend, each(1, decide_repricing{state, work}));
  run(backend, each(most_sampled, copy_sample{state, work, scores}));
  run(backend, each(state.experts, empty_expert{sample}));
  run(backend, each(most_sampled, choose_at_prices{sample}));
  finish_exactly(backend, sample, most_sampled);
  run(backend, each(state.experts, empty_expert{all}));
  run(backend, each(most_tokens, choose_at_prices{all}));
}

/// Gives each token's expert. `scores` has room for `most_tokens` rows, of which `*tokens` are used.
template <class Backend>
const std::int32_t* assign_evenly(Backend& backend, scratch_frame& frame, const std::int64_t* scores,
                                  const std::int32_t* tokens, std::int64_t most_tokens,
                                  std::int32_t experts) {
  constexpr int price_rounds = 16;  // by then a round costs more than the chains it saves
  const assignment state{scores, tokens, experts, frame.take<std::int32_t>(most_tokens).data,
                         frame.take<assignment_node>(experts + 1).data};
  run(backend, each(experts, initial_prices{state}));
  for (int round = 0; round <= price_rounds; ++round) {
    if (round > 0) run(backend, each(experts, adjust_price{state}));
    run(backend, each(most_tokens, choose_at_prices{state}));
  }
  reprice_by_sample(backend, state, most_tokens);
  finish_exactly(backend, state, most_tokens);
  return state.expert_of;
}

}  // namespace hmoe::detail
