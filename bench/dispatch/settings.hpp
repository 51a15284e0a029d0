// What hmoe-dispatch is asked, and what it finds.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "common/job.hpp"

namespace hmoe::bench {

/// `none` for any other name.
inline row_format format_named(const std::string& name) {
  const auto found = std::ranges::find(quantized_formats, name,
                                       [](row_format format) { return std::string_view(name_of(format)); });
  return found == quantized_formats.end() ? row_format::none : *found;
}

struct layer_settings {
  std::int64_t experts = 0;
  std::int64_t top_k = 0;
  std::int64_t hidden = 0;
  std::int64_t tokens = 128;
  std::int64_t max_tokens = 0;          // 0: `tokens`
  std::int64_t first_rank_tokens = -1;  // likewise
  bool step_bound = false;
  std::string dtype = "bf16";
  std::string combine_dtype;  // empty if the sums return in the rows' type
  std::string combine = "by-node";
  std::string path_name = "planned";
  double skew = 0;
  std::string logits;                      // the file, if any
  std::vector<std::int32_t> recorded_ids;  // [the file's tokens, top_k]
  int iterations = 20;
  int warmup = 3;
  int check = 1;
  bool fixed = false;
  bool graph = false;
  bool own_rows = false;

  std::int64_t expert_width = 0;
  int parts = 1;
  bool shadow = false;
  bool backward = false;
  std::int64_t replicas = 0;
  int shadow_slots = 2;
  double flops_per_second = 0;  // 0: measured
  double bytes_per_second = 0;

  std::int64_t tokens_of(int rank) const { return rank == 0 ? first_rank_tokens : tokens; }
  row_format format() const { return format_named(dtype); }
  row_format combine_format() const { return format_named(combine_dtype); }
  bool quantizes() const { return format() != row_format::none; }
  dispatch_path path() const {
    if (path_name == "planned") return dispatch_path::planned;
    if (path_name == "direct") return dispatch_path::direct;
    return path_name == "tokens" ? dispatch_path::tokens : dispatch_path::shared;
  }
  /// Whether the layer differs from the plain one, which is then timed beside it.
  bool has_optimizations() const { return expert_width > 0 && (parts > 1 || shadow || replicas > 0); }
};

inline bool is_mpi_rival(const std::string& algorithm) {
  return algorithm == "per-rank" || algorithm == "allgather";
}

struct layer_result {
  std::string algorithm;
  algorithm_choice choice;
  std::string why_no_windows;
  double dispatch_us = 0;
  double combine_us = 0;
  double layer_us = 0;
  double plain_layer_us = 0;
  std::int64_t shadowed = 0;
  std::int64_t wrong = 0;
  layer_traffic sent;
  memory_needs memory;
};

struct layer_findings {
  std::vector<double> expert_loads;
  std::int64_t least_network_bytes = 0;  // one row per token and remote node, with the even placement
  std::vector<layer_result> results;
};

layer_findings compare_on_host(rank_context& context, const layer_settings& settings);
layer_findings compare_on_gpu(rank_context& context, const layer_settings& settings);

}  // namespace hmoe::bench
