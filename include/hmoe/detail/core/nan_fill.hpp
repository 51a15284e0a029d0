// Puts NaN in the outputs of a call that has failed.
#pragma once

#include <cstddef>
#include <cstdint>

#include <hmoe/core/view.hpp>

namespace hmoe::detail {

/// What one call writes for its caller. Any may be empty.
struct call_outputs {
  matrix_view<std::byte> rows{};
  matrix_view<std::byte> row_weights{};
  matrix_view<std::byte> weights_gradient{};
  bool rows_are_inbox = false;  // as the rows' weights always are

  /// What the caller can still see once the call has thrown. It gets no inbox then, and peers may yet write
  /// there.
  call_outputs after_throw() const {
    return {.rows = rows_are_inbox ? matrix_view<std::byte>{} : rows, .weights_gradient = weights_gradient};
  }
};

HMOE_HOST_DEVICE inline bool is_set(const std::int32_t* flag) { return flag != nullptr && *flag != 0; }

/// A GPU loads both at once.
HMOE_HOST_DEVICE inline bool is_either_set(const std::int32_t* one, const std::int32_t* other) {
  if (one == nullptr) return is_set(other);
  return (*one | *(other == nullptr ? one : other)) != 0;
}

/// One worker's share.
HMOE_HOST_DEVICE inline void write_nan(matrix_view<std::byte> bytes, std::int64_t worker,
                                       std::int64_t workers) {
  constexpr std::byte all_ones{0xff};  // NaN in float32, float16, bfloat16 and E4M3 alike
  for (std::int64_t row = 0; row < bytes.rows; ++row) {
    for (std::int64_t column = worker; column < bytes.columns; column += workers)
      bytes(row, column) = all_ones;
  }
}

/// A step, by worker.
struct fill_with_nan {
  call_outputs outputs;
  std::int64_t workers;
  bool always;
  const std::int32_t* halted;
  const std::int32_t* inbox_failed;

  HMOE_HOST_DEVICE void operator()(std::int64_t worker) const {
    const bool failed = always || is_set(halted);
    if (!failed && !is_set(inbox_failed)) return;
    write_nan(outputs.rows, worker, workers);
    write_nan(outputs.row_weights, worker, workers);
    if (failed) write_nan(outputs.weights_gradient, worker, workers);
  }
};

/// Lets a call's last row job do that step itself, which spares a GPU a launch.
struct failed_rows {
  const std::int32_t* flag = nullptr;  // a failure besides a halt
  matrix_view<std::byte> rows{};
  matrix_view<std::byte> row_weights{};

  /// Gives whether the job has failed, and then does one worker's share.
  HMOE_HOST_DEVICE bool fill_if(const std::int32_t* halted, std::int64_t worker, std::int64_t workers) const {
    if (!is_either_set(halted, flag)) return false;
    write_nan(rows, worker, workers);
    write_nan(row_weights, worker, workers);
    return true;
  }
};

}  // namespace hmoe::detail
