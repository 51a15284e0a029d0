// NumPy's .npy format.
#pragma once

#include <string>

#include "arrays/array_header.hpp"

namespace hmoe::bench {

/// Leaves the file at its first element.
array_header read_npy_header(input_file& file);

/// The bytes of a file. `T` is float, double or std::int32_t.
template <class T>
std::string to_npy(const array<T>& data);

}  // namespace hmoe::bench
