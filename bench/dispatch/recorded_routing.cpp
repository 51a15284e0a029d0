#include "dispatch/recorded_routing.hpp"

#include "common/job.hpp"

namespace hmoe::bench {

array<float> read_recorded_logits(const std::string& path) {
  array<float> logits = read_array<float>(path);
  if (logits.shape.size() < 2 || logits.values.empty() || logits.shape.back() > limits::experts) {
    refuse(path, " has the shape ", to_text(logits.shape),
           "; logits must be [tokens, experts], with at least one token, and from 1 to ", limits::experts,
           " experts.");
  }
  logits.shape = {std::ssize(logits.values) / logits.shape.back(), logits.shape.back()};
  return logits;
}

std::vector<std::int32_t> top_experts(const array<float>& logits, std::int64_t top_k) {
  const std::int64_t tokens = logits.shape[0];
  std::vector<std::int32_t> ids(tokens * top_k);
  std::vector<float> weights(ids.size());
  route(host_executor(), gates::top_k{}, matrix_view{logits.values.data(), tokens, logits.shape[1]},
        {.ids = {ids.data(), tokens, top_k}, .weights = {weights.data(), tokens, top_k}});
  return ids;
}

}  // namespace hmoe::bench
