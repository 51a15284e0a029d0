// The routing rules in double precision, written for reading rather than speed.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <numeric>
#include <vector>

#include <hmoe/routing/routing.hpp>

namespace hmoe::test::oracle {

using reals = std::vector<double>;
using indices = std::vector<std::int32_t>;

inline double total(const reals& values) { return std::accumulate(values.begin(), values.end(), 0.0); }

inline reals transformed(reals values, const std::function<double(double)>& f) {
  std::ranges::transform(values, values.begin(), f);
  return values;
}

inline reals normalized(const reals& values) {
  return transformed(values, [sum = total(values)](double value) { return sum == 0 ? 0 : value / sum; });
}

inline reals softmax(const reals& logits) {
  return normalized(
      transformed(logits, [peak = std::ranges::max(logits)](double z) { return std::exp(z - peak); }));
}

inline double sigmoid(double z) { return 1 / (1 + std::exp(-z)); }

inline reals part(const reals& values, std::int64_t first, std::int64_t count) {
  return {values.begin() + first, values.begin() + first + count};
}

inline reals pick(const reals& values, const indices& ids) {
  reals picked;
  for (const std::int32_t id : ids) picked.push_back(values.at(id));
  return picked;
}

inline indices top(const reals& values, std::int64_t count) {
  indices order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int a, int b) { return values[a] > values[b]; });
  order.resize(count);
  return order;
}

inline reals scores(score_function score, const reals& logits) {
  if (score == score_function::softmax_of_top_k) return logits;
  if (score == score_function::sqrt_softplus)
    return transformed(logits, [](double z) { return std::sqrt(std::log1p(std::exp(z))); });
  return score == score_function::sigmoid ? transformed(logits, sigmoid) : softmax(logits);
}

/// One token's choices.
struct choices {
  indices ids;
  reals weights;
};

inline choices top_k(const gates::top_k& gate, const std::vector<float>& bias, const reals& logits,
                     std::int64_t k) {
  const reals s = scores(gate.score, logits);
  reals v = gate.bias_on == bias_target::logits ? logits : s;
  for (std::size_t e = 0; e < bias.size(); ++e) v[e] += bias[e];
  const std::int64_t width = std::ssize(v) / gate.groups;
  reals of_groups;
  for (std::int64_t group = 0; group < gate.groups; ++group) {
    const reals members = part(v, group * width, width);
    of_groups.push_back(total(pick(members, top(members, gate.group_score == group_score::max ? 1 : 2))));
  }
  const indices best = top(of_groups, gate.top_groups);
  for (std::int64_t e = 0; e < std::ssize(v); ++e) {
    if (std::ranges::count(best, e / width) == 0) v[e] = -HUGE_VAL;
  }
  const indices ids = top(v, k);
  reals weights = gate.score == score_function::softmax_of_top_k ? softmax(pick(s, ids)) : pick(s, ids);
  if (gate.renormalize) weights = normalized(weights);
  return {ids, transformed(weights, [&](double w) { return w * gate.scale; })};
}

inline choices sam(std::int64_t groups, const reals& logits, std::int64_t k) {
  const reals p = softmax(logits);
  const std::int64_t width = std::ssize(p) / groups;
  reals sums;
  for (std::int64_t group = 0; group < groups; ++group) sums.push_back(total(part(p, group * width, width)));
  const std::int64_t first = top(sums, 1)[0] * width;
  indices ids = top(part(p, first, width), k);
  for (std::int32_t& id : ids) id += static_cast<std::int32_t>(first);
  return {ids, pick(p, ids)};
}

inline choices softmax_of_top(const reals& logits, std::int64_t k) {
  return {top(logits, k), softmax(pick(logits, top(logits, k)))};
}

/// Drops from `[tokens, k]` choices by walking one queue.
inline void drop(choices& all, std::int64_t k, const capacity_options& options, std::int64_t capacity) {
  reals priorities(all.ids.size());
  for (std::int64_t i = 0; i < std::ssize(priorities); ++i) {
    if (options.keep == keep_order::choice_order) priorities[i] = -static_cast<double>(i % k);
    if (options.keep == keep_order::highest_weight) priorities[i] = all.weights[i];
  }
  std::vector<std::int64_t> taken(options.experts);
  for (const std::int32_t i : top(priorities, std::ssize(priorities))) {
    if (all.ids[i] == no_expert || ++taken[all.ids[i]] <= capacity) continue;
    all.ids[i] = no_expert;
    all.weights[i] = 0;
  }
  for (std::int64_t i = 0; options.renormalize_after_drop && i < std::ssize(priorities); i += k) {
    std::ranges::copy(normalized(part(all.weights, i, k)), all.weights.begin() + i);
  }
}

/// The gradient of `f` by central differences.
inline reals finite_differences(reals at, const std::function<double(const reals&)>& f) {
  constexpr double step = 1e-6;
  reals gradient;
  for (double& x : at) {
    const double centre = x;
    x = centre + step;
    const double above = f(at);
    x = centre - step;
    gradient.push_back((above - f(at)) / (2 * step));
    x = centre;
  }
  return gradient;
}

}  // namespace hmoe::test::oracle
