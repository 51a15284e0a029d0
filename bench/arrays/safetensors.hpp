// The safetensors format, in which PyTorch can save bfloat16.
#pragma once

#include "arrays/array_header.hpp"

namespace hmoe::bench {

/// The file must hold one tensor, under any name. Leaves it at the tensor's first element.
array_header read_safetensors_header(input_file& file);

}  // namespace hmoe::bench
