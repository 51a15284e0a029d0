// The routing of --logits.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "arrays/array.hpp"

namespace hmoe::bench {

/// The file's logits as `[tokens, experts]`, with its leading dimensions flattened. It has a token at least.
array<float> read_recorded_logits(const std::string& path);

/// `[tokens, top_k]`: the experts of each token's largest logits, by the library's rules for ties and NaNs.
std::vector<std::int32_t> top_experts(const array<float>& logits, std::int64_t top_k);

}  // namespace hmoe::bench
