// A call that fails leaves NaN in its outputs, never an earlier step's values or a part of its own.
#pragma once

#include <cstddef>
#include <cstdint>

#include <hmoe/detail/comm/rank_context.hpp>
#include <hmoe/detail/core/steps.hpp>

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

/// By worker.
struct fill_with_nan {
  call_outputs outputs;
  std::int64_t workers;
  bool always;
  const std::int32_t* halted;
  const std::int32_t* inbox_failed;

  HMOE_HOST_DEVICE void operator()(std::int64_t worker) const {
    const bool failed = always || is_set(halted);
    if (!failed && !is_set(inbox_failed)) return;
    fill(outputs.rows, worker);
    fill(outputs.row_weights, worker);
    if (failed) fill(outputs.weights_gradient, worker);
  }

  HMOE_HOST_DEVICE static bool is_set(const std::int32_t* flag) { return flag != nullptr && *flag != 0; }
  HMOE_HOST_DEVICE void fill(matrix_view<std::byte> bytes, std::int64_t worker) const {
    constexpr std::byte all_ones{0xff};  // NaN in float32, float16, bfloat16 and E4M3 alike
    for (std::int64_t row = 0; row < bytes.rows; ++row) {
      for (std::int64_t column = worker; column < bytes.columns; column += workers)
        bytes(row, column) = all_ones;
    }
  }
};

/// `rank_context::collective`, and NaN in `outputs` if it throws or the GPU halts; in their rows alone if
/// `*inbox_failed` is set.
template <class Backend, class Body>
void collective_or_nan(rank_context<Backend>& ranks, Backend& on, const call& which,
                       const call_outputs& outputs, const std::int32_t* inbox_failed, const Body& body) {
  // On a GPU the step follows every call and nearly always does nothing, so it is small.
  constexpr std::int64_t workers = Backend::small_step_size;
  const std::int32_t* const halted = ranks.size() > 1 ? ranks.io().halted() : nullptr;
  try {
    ranks.collective(on, which, [&] {
      body();
      if (halted != nullptr || inbox_failed != nullptr)
        run(on, each(workers, fill_with_nan{outputs, workers, false, halted, inbox_failed}));
    });
  } catch (...) {
    try {
      run(on, each(workers, fill_with_nan{outputs.after_throw(), workers, true, nullptr, nullptr}));
      ranks.io().note_work(on);
    } catch (const error&) {  // NOLINT(bugprone-empty-catch): the first failure is the one to report
    }
    throw;
  }
}

}  // namespace hmoe::detail
