#include "dispatch/workload.hpp"

#include <cmath>
#include <numeric>
#include <random>
#include <set>

namespace hmoe::bench {
namespace {

/// k distinct experts per token, expert e with a weight of (e + 1)^-skew: those with the k smallest
/// of exponential draws, each divided by its expert's weight.
std::vector<std::int32_t> draw_ids(const layer_settings& settings, int rank) {
  std::mt19937_64 random(rank);
  std::exponential_distribution<double> exponential;
  std::vector<double> inverse_weights(settings.experts);
  for (std::int64_t expert = 0; expert < settings.experts; ++expert)
    inverse_weights[expert] = std::pow(static_cast<double>(expert + 1), settings.skew);
  std::vector<std::pair<double, std::int32_t>> draws(settings.experts);
  std::vector<std::int32_t> ids;
  for (std::int64_t token = 0; token < settings.tokens; ++token) {
    for (std::int32_t expert = 0; expert < settings.experts; ++expert)
      draws[expert] = {exponential(random) * inverse_weights[expert], expert};
    std::partial_sort(draws.begin(), draws.begin() + settings.top_k, draws.end());
    for (std::int64_t choice = 0; choice < settings.top_k; ++choice) ids.push_back(draws[choice].second);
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

/// Where `plan_parts` starts each part of a rank's tokens, followed by their number. A dispatcher of one rank
/// and one expert is asked, since the cuts depend on neither.
std::vector<std::int64_t> find_part_starts(const layer_settings& settings, std::int64_t most_tokens) {
  if (settings.parts == 1) return {0, settings.tokens};
  auto moe = make_dispatcher<float>(host_executor(),
                                    {.experts = 1, .top_k = 1, .hidden = 1, .max_tokens = most_tokens});
  std::vector<std::int32_t> ids(settings.tokens);
  std::vector<float> weights(settings.tokens);
  std::vector<plan> parts(settings.parts);
  plan_parts(moe, routing{{ids.data(), settings.tokens, 1}, {weights.data(), settings.tokens, 1}}, parts);
  std::vector<std::int64_t> starts{0};
  for (const plan& part : parts) starts.push_back(starts.back() + part.tokens());
  return starts;
}

dispatcher<bfloat16, host_executor> single_expert(std::int64_t hidden) {
  return make_dispatcher<bfloat16>(host_executor(),
                                   {.experts = 1, .top_k = 1, .hidden = hidden, .max_tokens = 1});
}

/// Dispatches one token, and looks at its inbox.
packed_layout find_packed_layout(row_format format, std::int64_t hidden) {
  auto moe = single_expert(hidden);
  std::int32_t id = 0;
  float weight = 1;
  const std::vector<bfloat16> token(hidden);
  const coded_inbox packed = moe.dispatch(moe.plan(routing{{&id, 1, 1}, {&weight, 1, 1}}),
                                          quantize(matrix_view{token.data(), 1, hidden}, format));
  const coded_rows row = packed.coded();
  return {row.codes.columns,      row.scales.data - row.codes.data,
          row.scales.columns,     as_bytes(row.row_scales).data - row.codes.data,
          row.row_scales.columns, row.codes.stride};
}

/// One message between each pair of ranks that has `bytes(from, to)` to send.
template <class Bytes>
traffic direct_traffic(const topology& nodes, const Bytes& bytes) {
  traffic sum;
  for (int from = 0; from < nodes.ranks(); ++from) {
    for (int to = 0; to < nodes.ranks(); ++to) {
      if (from == to || bytes(from, to) == 0) continue;
      sum.links.push_back({.from = from, .to = to, .messages = 1, .bytes = bytes(from, to)});
      if (nodes.node_of(from) == nodes.node_of(to)) continue;
      ++sum.network_messages;
      sum.network_bytes += bytes(from, to);
    }
  }
  return sum;
}

}  // namespace

workload::workload(rank_context& context, const layer_settings& settings)
    : settings_(settings),
      nodes_(context.nodes()),
      nvfp4_(settings.format() == row_format::nvfp4),
      rank_(settings.path() == dispatch_path::shared ? 0 : context.rank()),
      ids_(context.gather(settings.logits.empty() ? draw_ids(settings, rank_)
                                                  : cycle_recorded_ids(settings, rank_))),
      loads_(count_loads(ids_, settings.experts)),
      base_(settings.replicas == 0
                ? placement::even(settings.experts, context.size())
                : balanced_placement(loads_, nodes_, {.slots = settings.experts + settings.replicas})),
      part_starts_(find_part_starts(settings, most_tokens_of_a_part())),
      packed_rows_(settings.quantizes() ? find_packed_layout(settings.format(), settings.hidden)
                                        : packed_layout{}) {}

std::vector<float> workload::decoded(const std::vector<std::byte>& packed) const {
  const packed_layout& at = packed_rows_;
  const std::int64_t rows = std::ssize(packed) / at.bytes;
  std::vector<float> values(rows * settings_.hidden);
  if (rows == 0) return values;
  const coded_rows parts{{packed.data(), rows, at.code_bytes, at.bytes},
                         {packed.data() + at.scales_offset, rows, at.scale_bytes, at.bytes},
                         {reinterpret_cast<const float*>(packed.data() + at.row_scales_offset), rows,
                          at.row_scales, at.bytes / std::int64_t{sizeof(float)}},
                         settings_.format()};
  single_expert(settings_.hidden).decode(parts, matrix_view{values.data(), rows, settings_.hidden});
  return values;
}

std::vector<std::int32_t> workload::own_ids() const {
  const std::int64_t count = settings_.tokens * settings_.top_k;
  return {ids_.begin() + rank_ * count, ids_.begin() + (rank_ + 1) * count};
}

std::vector<matrix_view<const std::int32_t>> workload::ids_by_rank() const {
  const matrix_view<const std::int32_t> all{ids_.data(), nodes_.ranks() * settings_.tokens, settings_.top_k};
  std::vector<matrix_view<const std::int32_t>> views(nodes_.ranks());
  for (int rank = 0; rank < nodes_.ranks(); ++rank)
    views[rank] = all.slice(rank * settings_.tokens, settings_.tokens_of(rank));
  return views;
}

std::vector<matrix_view<const std::int32_t>> workload::ids_of_part(int part) const {
  std::vector<matrix_view<const std::int32_t>> views = ids_by_rank();
  for (auto& view : views) view = view.slice(part_starts_[part], part_starts_[part + 1] - part_starts_[part]);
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
  std::vector<std::vector<std::int64_t>> rows(nodes_.ranks(), std::vector<std::int64_t>(nodes_.ranks()));
  std::vector<std::int64_t> rank_rows(nodes_.ranks());
  const std::int64_t choices = settings_.tokens * settings_.top_k;
  for (int source = 0; source < nodes_.ranks(); ++source) {
    for (std::int64_t i = 0; i < choices; ++i) {
      const int owner = owners[ids_[source * choices + i]];
      ++rows[source][owner];
      ++rank_rows[owner];
    }
  }
  return {
      .dispatch = direct_traffic(nodes_, [&](int from, int to) { return rows[from][to] * row_bytes_out; }),
      .combine = direct_traffic(nodes_, [&](int from, int to) { return rows[to][from] * row_bytes_back; }),
      .rank_rows = rank_rows};
}

layer_traffic workload::traffic_per_rank(std::int64_t row_bytes, bool to_all) const {
  const std::vector<int> owners = even_owners();
  std::vector<std::vector<std::int64_t>> rows(
      nodes_.ranks(), std::vector<std::int64_t>(nodes_.ranks(), to_all ? settings_.tokens : 0));
  for (std::int64_t token = 0; token < nodes_.ranks() * settings_.tokens && !to_all; ++token) {
    std::set<int> visited;
    for (std::int64_t choice = 0; choice < settings_.top_k; ++choice)
      visited.insert(owners[ids_[token * settings_.top_k + choice]]);
    for (const int owner : visited) ++rows[token / settings_.tokens][owner];
  }
  const std::int64_t token_bytes = token_message_bytes(row_bytes);
  return {.dispatch = direct_traffic(nodes_, [&](int from, int to) { return rows[from][to] * token_bytes; }),
          .combine = direct_traffic(nodes_, [&](int from, int to) { return rows[to][from] * row_bytes; }),
          .rank_rows = traffic_per_choice(row_bytes, row_bytes).rank_rows};
}

float workload::weight(std::int64_t token, std::int64_t choice) const {
  return mix(mix(rank_, token), -1 - choice) % 2 == 0 ? 0.25F : 0.125F;
}

float workload::token_value(std::int64_t token, std::int64_t column) const {
  constexpr std::array values{-2.0F, -1.0F, -0.5F, -0.25F, 0.25F, 0.5F, 1.0F, 2.0F};
  const float value = values[mix(mix(rank_, token), column) % values.size()];
  // NVFP4 makes a block's largest value 6, and has no code for an eighth of that.
  return std::abs(value) == values[4] && nvfp4_ ? 2 * value : value;
}

float workload::mark(std::int32_t expert, std::int64_t column) {
  constexpr int bits = 64;
  return (mix(0, expert) >> (column % bits)) % 2 == 0 ? 1 : -1;
}

std::int64_t workload::wrong_marked_tokens(const std::vector<float>& output) const {
  std::int64_t wrong = 0;
  std::vector<float> factors(settings_.hidden);
  for (std::int64_t token = 0; token < settings_.tokens_of(rank_); ++token) {
    std::ranges::fill(factors, 0);
    for (std::int64_t choice = 0; choice < settings_.top_k; ++choice) {
      const float factor = weight(token, choice);
      const std::int32_t expert = id(token, choice);
      for (std::int64_t column = 0; column < settings_.hidden; ++column)
        factors[column] += factor * mark(expert, column);
    }
    wrong += is_near(&output[token * settings_.hidden], factors, token) ? 0 : 1;
  }
  return wrong;
}

bool workload::is_near(const float* output, const std::vector<float>& factors, std::int64_t token) const {
  // Only sums of very many choices round, by a few of bfloat16's last places, and so do int8's codes.
  const float slack = static_cast<float>(settings_.top_k) / 256;
  bool all_near = true;
  double squared_error = 0;
  double squared_token = 0;
  for (std::int64_t column = 0; column < settings_.hidden; ++column) {
    const float value = token_value(token, column);
    const float error = output[column] / value - factors[column];
    all_near &= std::abs(error) <= slack;
    squared_error += error * value * error * value;
    squared_token += value * value;
  }
  const row_format back = settings_.combine_format();
  if (back == row_format::none) return all_near;
  // A quantised sum is off by up to half a step of its codes, at the size of the largest sum there can be.
  const double half_step = back == row_format::mxfp4 || back == row_format::nvfp4 ? 0x1p-2 : 0x1p-4;
  double weights = 0;
  for (std::int64_t choice = 0; choice < settings_.top_k; ++choice) weights += weight(token, choice);
  return std::sqrt(squared_error) <= (half_step * weights + slack) * std::sqrt(squared_token);
}

float workload::parameter(std::int32_t expert, std::int64_t index) const {
  // Eight levels, scaled by a power of two near 1 / sqrt(inputs): exact in every type, and outputs stay
  // near 1.
  constexpr int levels = 8;
  const std::int64_t inputs =
      index < settings_.hidden * settings_.expert_width ? settings_.hidden : settings_.expert_width;
  const auto level = static_cast<float>(mix(expert, index) % levels) - (levels - 1) / 2.0F;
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
