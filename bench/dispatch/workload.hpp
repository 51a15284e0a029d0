// The routing, seeded or recorded, and the values that every algorithm is given.
#pragma once

#include <cstdint>
#include <vector>

#include "dispatch/settings.hpp"

namespace hmoe::bench {

/// Where the library puts the parts of a quantised row.
struct packed_layout {
  std::int64_t code_bytes = 0;
  std::int64_t scales_offset = 0;
  std::int64_t scale_bytes = 0;
  std::int64_t row_scales_offset = 0;
  std::int64_t row_scales = 0;
  std::int64_t bytes = 0;
};

class workload {
 public:
  /// Collective.
  workload(rank_context& context, const layer_settings& settings);

  std::vector<std::int32_t> own_ids() const;
  std::vector<matrix_view<const std::int32_t>> ids_by_rank() const;
  /// Each rank's ids in one part of the pipeline.
  std::vector<matrix_view<const std::int32_t>> ids_of_part(int part) const;
  /// All zeros unless the rows are quantised.
  const packed_layout& packed_rows() const { return packed_rows_; }
  /// The values of such rows, which are in host memory.
  std::vector<float> decoded(const std::vector<std::byte>& packed) const;
  /// What lets `plan_parts` cut as it prefers.
  std::int64_t most_tokens_of_a_part() const {
    return ceil_div(settings_.tokens, std::max(settings_.parts - 1, 1));
  }
  const std::vector<double>& expert_loads() const { return loads_; }
  /// The even one, or the balancer's for `--replicas`.
  const placement& base_placement() const { return base_; }
  /// How many (token, other node) pairs there are.
  std::int64_t remote_visits() const;
  /// One row per choice, straight to its expert's rank.
  layer_traffic traffic_per_choice(std::int64_t row_bytes_out, std::int64_t row_bytes_back) const;
  /// One row per token and rank that it visits, or with `to_all` every rank. Ids and weights travel out too.
  layer_traffic traffic_per_rank(std::int64_t row_bytes, bool to_all) const;
  /// Of a token with its ids and weights, padded so that the next token's are aligned.
  std::int64_t token_message_bytes(std::int64_t row_bytes) const {
    constexpr std::int64_t word = sizeof(float);
    return word * (2 * settings_.top_k + ceil_div(row_bytes, word));
  }
  /// Each expert's rank, with the even placement.
  std::vector<int> even_owners() const;

  // Powers of two and their negatives: exact in every type and all formats but int8, and so are their sums.
  float weight(std::int64_t token, std::int64_t choice) const;
  float token_value(std::int64_t token, std::int64_t column) const;
  float output_gradient(std::int64_t token, std::int64_t column) const {
    return token_value(token, column + settings_.hidden);
  }

  /// A stand-in expert flips the signs of its own set of columns, so a row that went to the wrong one shows.
  static float mark(std::int32_t expert, std::int64_t column);
  /// How many of this rank's tokens did not come back as the marked, weighted sum.
  std::int64_t wrong_marked_tokens(const std::vector<float>& output) const;

  /// A real expert is `second(relu(first(x)))`: a [hidden, width] matrix, then a [width, hidden] one.
  float parameter(std::int32_t expert, std::int64_t index) const;
  /// As above, for real experts and a few tokens. `precision` is the element type's relative error.
  std::int64_t wrong_layer_tokens(const std::vector<float>& output, double precision) const;

 private:
  bool is_near(const float* output, const std::vector<float>& factors, std::int64_t token) const;
  std::int32_t id(std::int64_t token, std::int64_t choice) const {
    return ids_[(rank_ * settings_.tokens + token) * settings_.top_k + choice];
  }

  const layer_settings& settings_;
  const topology& nodes_;
  bool nvfp4_;
  int rank_;  // whose batch this rank has
  std::vector<std::int32_t> ids_;
  std::vector<double> loads_;
  placement base_;
  std::vector<std::int64_t> part_starts_;
  packed_layout packed_rows_;
};

/// How many runs of `width` values differ from the expected ones by more than rounding.
std::int64_t wrong_rows(const std::vector<float>& got, const std::vector<float>& expected, std::int64_t width,
                        double precision);

}  // namespace hmoe::bench
