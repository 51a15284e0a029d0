#include "dispatch/workload.hpp"

#include <cmath>
#include <numeric>
#include <random>
#include <set>

namespace hmoe::bench {
namespace {

/// k distinct experts per token, expert e with a weight of (e + 1)^-skew: the k first to finish a race of
/// exponentials.
std::vector<std::int32_t> draw_ids(const layer_settings& settings, int rank) {
  std::mt19937_64 random(rank);
  std::exponential_distribution<double> race;
  std::vector<double> slowness(settings.experts);
  for (std::int64_t expert = 0; expert < settings.experts; ++expert)
    slowness[expert] = std::pow(static_cast<double>(expert + 1), settings.skew);
  std::vector<std::pair<double, std::int32_t>> finishes(settings.experts);
  std::vector<std::int32_t> ids;
  for (std::int64_t token = 0; token < settings.tokens; ++token) {
    for (std::int32_t expert = 0; expert < settings.experts; ++expert)
      finishes[expert] = {race(random) * slowness[expert], expert};
    std::partial_sort(finishes.begin(), finishes.begin() + settings.top_k, finishes.end());
    for (std::int64_t choice = 0; choice < settings.top_k; ++choice) ids.push_back(finishes[choice].second);
  }
  return ids;
}

/// The ranks take consecutive runs of the recorded tokens, which start again after the last.
std::vector<std::int32_t> cycle_recorded_ids(const layer_settings& settings, int rank) {
  const std::int64_t count = settings.tokens * settings.top_k;
  std::vector<std::int32_t> ids(count);
  for (std::int64_t i = 0; i < count; ++i)
    ids[i] = settings.recorded_ids[(rank * count + i) % std::ssize(settings.recorded_ids)];
  return ids;
}

std::vector<double> count_loads(const std::vector<std::int32_t>& ids, std::int64_t experts) {
  std::vector<double> loads(experts);
  for (const std::int32_t id : ids) ++loads[id];
  return loads;
}

}  // namespace

workload::workload(rank_context& context, const layer_settings& settings)
    : settings_(settings),
      nodes_(context.nodes()),
      rank_(context.rank()),
      ids_(context.gather(settings.logits.empty() ? draw_ids(settings, rank_)
                                                  : cycle_recorded_ids(settings, rank_))),
      loads_(count_loads(ids_, settings.experts)),
      base_(settings.replicas == 0
                ? placement::even(settings.experts, context.size())
                : balanced_placement(loads_, nodes_, {.slots = settings.experts + settings.replicas})) {}

std::vector<std::int32_t> workload::own_ids() const {
  const std::int64_t count = settings_.tokens * settings_.top_k;
  return {ids_.begin() + rank_ * count, ids_.begin() + (rank_ + 1) * count};
}

std::vector<matrix_view<const std::int32_t>> workload::ids_by_rank(int parts, int part) const {
  const matrix_view<const std::int32_t> all{ids_.data(), nodes_.ranks() * settings_.tokens, settings_.top_k};
  const detail::part_cuts cuts{settings_.tokens, parts, most_tokens_of_a_part()};
  std::vector<matrix_view<const std::int32_t>> views(nodes_.ranks());
  for (int rank = 0; rank < nodes_.ranks(); ++rank)
    views[rank] = cuts.of(all.slice(rank * settings_.tokens, settings_.tokens), part);
  return views;
}

std::vector<int> workload::even_owners() const {
  const placement even = placement::even(settings_.experts, nodes_.ranks());
  std::vector<int> owners;
  for (int rank = 0; rank < nodes_.ranks(); ++rank)
    owners.insert(owners.end(), even.experts_of(rank).size(), rank);
  return owners;
}

std::int64_t workload::remote_visits() const {
  const std::vector<int> owners = even_owners();
  std::int64_t visits = 0;
  for (std::int64_t token = 0; token < nodes_.ranks() * settings_.tokens; ++token) {
    std::set<int> visited{nodes_.node_of(static_cast<int>(token / settings_.tokens))};
    for (std::int64_t choice = 0; choice < settings_.top_k; ++choice)
      visited.insert(nodes_.node_of(owners[ids_[token * settings_.top_k + choice]]));
    visits += std::ssize(visited) - 1;
  }
  return visits;
}

layer_traffic workload::traffic_per_choice(std::int64_t row_bytes_out, std::int64_t row_bytes_back) const {
  const std::vector<int> owners = even_owners();
  const exchange_options options{.topology = nodes_};
  detail::traffic_meter out(options);
  detail::traffic_meter back(options);
  std::vector<std::int64_t> rank_rows(nodes_.ranks());
  const std::int64_t choices = settings_.tokens * settings_.top_k;
  for (int source = 0; source < nodes_.ranks(); ++source) {
    std::vector<std::int64_t> rows(nodes_.ranks());
    for (std::int64_t i = 0; i < choices; ++i) ++rows[owners[ids_[source * choices + i]]];
    for (int owner = 0; owner < nodes_.ranks(); ++owner) {
      out.message(source, owner, rows[owner] * row_bytes_out);
      back.message(owner, source, rows[owner] * row_bytes_back);
      rank_rows[owner] += rows[owner];
    }
  }
  return {.dispatch = out.total(), .combine = back.total(), .rank_rows = rank_rows};
}

float workload::weight(std::int64_t token, std::int64_t choice) const {
  return detail::mix(detail::mix(rank_, token), -1 - choice) % 2 == 0 ? 0.25F : 0.125F;
}

float workload::token_value(std::int64_t token, std::int64_t column) const {
  constexpr std::array values{-2.0F, -1.0F, -0.5F, -0.25F, 0.25F, 0.5F, 1.0F, 2.0F};
  return values[detail::mix(detail::mix(rank_, token), column) % values.size()];
}

float workload::mark(std::int32_t expert, std::int64_t column) {
  constexpr int bits = 64;
  return (detail::mix(0, expert) >> (column % bits)) % 2 == 0 ? 1 : -1;
}

std::int64_t workload::wrong_marked_tokens(const std::vector<float>& output) const {
  // Only sums of very many choices round, by a few of bfloat16's last places.
  const float slack = static_cast<float>(settings_.top_k) / 256;
  std::int64_t wrong = 0;
  std::vector<float> factors(settings_.hidden);
  for (std::int64_t token = 0; token < settings_.tokens; ++token) {
    std::ranges::fill(factors, 0);
    for (std::int64_t choice = 0; choice < settings_.top_k; ++choice) {
      const float factor = weight(token, choice);
      const std::int32_t expert = id(token, choice);
      for (std::int64_t column = 0; column < settings_.hidden; ++column)
        factors[column] += factor * mark(expert, column);
    }
    bool right = true;
    for (std::int64_t column = 0; column < settings_.hidden; ++column) {
      right &= std::abs(output[token * settings_.hidden + column] / token_value(token, column) -
                        factors[column]) <= slack;
    }
    wrong += right ? 0 : 1;
  }
  return wrong;
}

float workload::parameter(std::int32_t expert, std::int64_t index) const {
  // Eight levels, scaled by a power of two near 1 / sqrt(inputs): exact in every type, and outputs stay
  // near 1.
  constexpr int levels = 8;
  const std::int64_t inputs =
      index < settings_.hidden * settings_.expert_width ? settings_.hidden : settings_.expert_width;
  const auto level = static_cast<float>(detail::mix(expert, index) % levels) - (levels - 1) / 2.0F;
  return level /
         static_cast<float>(std::uint64_t{2} << (std::bit_width(static_cast<std::uint64_t>(inputs)) / 2));
}

std::int64_t workload::wrong_layer_tokens(const std::vector<float>& output, double precision) const {
  constexpr std::int64_t samples = 3;  // each costs as much as drawing k experts' parameters
  const std::int64_t hidden = settings_.hidden;
  const std::int64_t width = settings_.expert_width;
  std::int64_t wrong = 0;
  for (std::int64_t sample = 0; sample < std::min(samples, settings_.tokens); ++sample) {
    const std::int64_t token = (settings_.tokens - 1) * sample / (samples - 1);
    std::vector<float> expected(hidden);
    for (std::int64_t choice = 0; choice < settings_.top_k; ++choice) {
      for (std::int64_t unit = 0; unit < width; ++unit) {
        float inner = 0;
        for (std::int64_t column = 0; column < hidden; ++column)
          inner += parameter(id(token, choice), column * width + unit) * token_value(token, column);
        inner = weight(token, choice) * std::max(inner, 0.0F);
        for (std::int64_t column = 0; column < hidden && inner > 0; ++column)
          expected[column] += inner * parameter(id(token, choice), (width + unit) * hidden + column);
      }
    }
    wrong += wrong_rows({output.begin() + token * hidden, output.begin() + (token + 1) * hidden}, expected,
                        hidden, precision);
  }
  return wrong;
}

std::int64_t wrong_rows(const std::vector<float>& got, const std::vector<float>& expected, std::int64_t width,
                        double precision) {
  // A value is rounded a few times on its way, at the size of its largest terms.
  constexpr double roundings = 8;
  double largest = 0;
  for (const float value : expected) largest = std::max<double>(largest, std::abs(value));
  std::int64_t wrong = 0;
  for (std::int64_t first = 0; first < std::ssize(expected); first += width) {
    bool right = true;
    for (std::int64_t i = first; i < first + width; ++i)
      right &= std::abs(got[i] - expected[i]) <= roundings * precision * largest;
    wrong += right ? 0 : 1;
  }
  return wrong;
}

}  // namespace hmoe::bench
