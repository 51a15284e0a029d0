// NumPy has no bfloat16 or FP8, so people save the bits of such numbers under another type. This recognises
// those files.
#pragma once

#include <vector>

#include "arrays/array_header.hpp"

namespace hmoe::bench {

/// Refuses a model's logits, activations or weights if the `values` that the file's type gives are really the
/// bits of other numbers. Where both readings are plausible, the file's own stands.
void refuse_bit_patterns(const input_file& file, const array_header& header,
                         const std::vector<float>& values);

}  // namespace hmoe::bench
