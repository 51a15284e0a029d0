// One rank's gate and dispatcher, which the benchmarks of the plan and of the rows share.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <vector>

#include <hmoe/hmoe.hpp>

#include "kernels/batch.hpp"

namespace hmoe::bench {

/// The choices in the inbox's order: by expert, and then by token.
inline void sort_by_expert(const std::vector<std::int32_t>& ids, std::vector<std::int32_t>& order) {
  order.resize(ids.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return ids[a] < ids[b]; });
}

template <class Executor>
struct single_rank_layer {
  single_rank_layer(const Executor& exec, const gate_shape& shape, std::int64_t hidden)
      : batch(exec, shape),
        moe(make_dispatcher<bfloat16>(exec, {.experts = shape.experts,
                                             .top_k = shape.k,
                                             .hidden = hidden,
                                             .max_tokens = shape.tokens,
                                             // A GPU's work is timed in a graph, which needs fixed sizes.
                                             .sizing = runs_on_host<Executor> ? sizing::exact : sizing::fixed,
                                             .inboxes = 1})) {}

  void route_and_plan(const gates::top_k& gate) {
    made = {};  // so that the next plan takes its memory
    batch.route_with(gate);
    made = moe.plan(batch.choices());
  }

  /// Whether `holds(token, row)` for each choice, with the inbox row that a stable sort gives it.
  template <class Test>
  bool every_row(const Test& holds) const {
    std::vector<std::int32_t> order;
    sort_by_expert(batch.chosen().ids, order);
    for (std::int64_t row = 0; row < std::ssize(order); ++row) {
      if (!holds(order[row] / batch.shape.k, row)) return false;
    }
    return true;
  }

  gate_batch<Executor> batch;
  dispatcher<bfloat16, Executor> moe;
  plan made;
};

}  // namespace hmoe::bench
