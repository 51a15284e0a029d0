// Sums a term of every choice by its expert, in token order, so that all executors give the same bits.
#pragma once

#include <cstdint>

#include <hmoe/detail/core/memory.hpp>
#include <hmoe/detail/core/steps.hpp>
#include <hmoe/detail/routing/lanes.hpp>

namespace hmoe::detail {

/// Both are `[tokens, k]`, with no gap between rows.
struct choice_terms {
  matrix_view<std::int32_t> ids;
  matrix_view<float> values;

  template <class Token, class Ids, class Values>
  HMOE_DETAIL_LANES void store(Token& token, const Ids& own_ids, const Values& own_values) const {
    token.store_choices(ids.row(token.index()), own_ids);
    token.store_choices(values.row(token.index()), own_values);
  }
};

/// Negative for an id out of range.
struct expert_of_term {
  const std::int32_t* ids;
  std::int32_t experts;
  HMOE_HOST_DEVICE std::int32_t operator()(std::int64_t i) const { return ids[i] < experts ? ids[i] : -1; }
};

struct sort_terms {
  expert_of_term expert_of;
  const float* values;
  const std::int32_t* ordinals;
  const std::int32_t* starts;
  float* sorted;

  HMOE_HOST_DEVICE void operator()(std::int64_t i) const {
    const std::int32_t expert = expert_of(i);
    if (expert >= 0) sorted[starts[expert] + ordinals[i]] = values[i];
  }
};

struct sum_sorted_terms {
  const float* sorted;
  const std::int32_t* starts;
  float* sums;

  HMOE_HOST_DEVICE void operator()(std::int64_t expert) const {
    double sum = 0;
    for (std::int64_t i = starts[expert]; i < starts[expert + 1]; ++i) sum += sorted[i];
    sums[expert] = static_cast<float>(sum);
  }
};

template <class Backend>
void sum_by_expert(Backend& backend, const choice_terms& terms, vector_view<float> sums) {
  const std::int64_t size = terms.ids.rows * terms.ids.columns;
  const expert_of_term expert_of{terms.ids.data, static_cast<std::int32_t>(sums.size)};
  scratch_frame frame(backend.scratch());
  std::int32_t* const ordinals = frame.take<std::int32_t>(size).data;
  std::int32_t* const counts = frame.take<std::int32_t>(sums.size).data;
  std::int32_t* const starts = frame.take<std::int32_t>(sums.size + 1).data;
  float* const sorted = frame.take<float>(size).data;
  run(backend, rank_keys(size, expert_of.experts, expert_of, ordinals, counts),
      scan(sums.size, read_from{counts}, starts),
      each(size, sort_terms{expert_of, terms.values.data, ordinals, starts, sorted}),
      each(sums.size, sum_sorted_terms{sorted, starts, sums.data}));
}

}  // namespace hmoe::detail
