#include "support/scale_rows.hpp"

#include "support/steps.hpp"

namespace hmoe::test {
namespace {

template <class In, class Out>
struct scale_by_slot {
  vector_view<const std::int32_t> offsets;
  const float* factors;
  matrix_view<const In> input;
  matrix_view<Out> output;

  HMOE_HOST_DEVICE void operator()(std::int64_t row) const {
    const std::int64_t slots = offsets.size - 1;
    std::int64_t slot = 0;
    while (slot < slots && offsets[slot + 1] <= row) ++slot;
    for (std::int64_t c = 0; slot < slots && c < output.columns; ++c)
      output(row, c) = Out(factors[slot] * static_cast<float>(input(row, c % input.columns)));
  }
};

template <class T>
matrix_view<T> typed(const detail::any_view& view) {
  return {reinterpret_cast<T*>(view.bytes().data), view.rows, view.columns, view.stride};
}

}  // namespace

void scale_rows(const executor& exec, vector_view<const std::int32_t> offsets, const float* factors,
                const detail::any_view& input, const detail::any_view& output) {
  detail::with_element(input.type, [&]<class In>(In) {
    detail::with_element(output.type, [&]<class Out>(Out) {
      run(backend_of(exec),
          detail::each(input.rows,
                       scale_by_slot<In, Out>{offsets, factors, typed<const In>(input), typed<Out>(output)}));
    });
  });
}

}  // namespace hmoe::test
