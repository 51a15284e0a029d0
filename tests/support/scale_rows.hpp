// Experts that run on the executor. They are compiled apart, so that the tests that use them need no nvcc.
#pragma once

#include <hmoe/detail/values/any_view.hpp>

#include "support/device.hpp"

namespace hmoe::test {

/// Output column c is input column c modulo the input's width, times the factor of the row's slot.
void scale_rows(const executor& exec, vector_view<const std::int32_t> offsets, const float* factors,
                const detail::any_view& input, const detail::any_view& output);

}  // namespace hmoe::test
