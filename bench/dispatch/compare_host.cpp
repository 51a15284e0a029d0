#ifndef HMOE_WITHOUT_OPENBLAS
#include <cblas.h>
#endif

#include "dispatch/timed_algorithm.hpp"

namespace hmoe::bench {
namespace {

/// Calls `body(first, last)` on consecutive runs of at least `grain` items, one run for each thread.
template <class Body>
void on_threads(int threads, std::int64_t count, std::int64_t grain, const Body& body) {
  const std::int64_t runs = std::min<std::int64_t>(threads, count / grain);
  if (runs <= 1) return body(0, count);
#ifdef _OPENMP
#pragma omp parallel for num_threads(runs) schedule(static)
#endif
  for (std::int64_t run = 0; run < runs; ++run) body(count * run / runs, count * (run + 1) / runs);
}

struct host_device {
  using executor = host_executor;
  template <class T>
  using number = float;

  /// Fewer values or bytes than these are done before another thread wakes.
  static constexpr std::int64_t grain_values = 2048;
  static constexpr std::int64_t grain_bytes = std::int64_t{1} << 17;

  int threads;
  host_executor exec{host_options{.threads = threads}};

  template <class From, class To>
  void convert(const From* from, To* to, std::int64_t count) const {
    on_threads(threads, count, grain_values, [=](std::int64_t first, std::int64_t last) {
      for (std::int64_t i = first; i < last; ++i) to[i] = To(static_cast<float>(from[i]));
    });
  }
  /// Zeroes `values` where `gate` is not positive: ReLU, and its backward.
  void keep_where_positive(const float* gate, float* values, std::int64_t count) const {
    on_threads(threads, count, grain_values, [=](std::int64_t first, std::int64_t last) {
      for (std::int64_t i = first; i < last; ++i) values[i] = gate[i] > 0 ? values[i] : 0;
    });
  }
  void copy_runs(const byte_run* runs, std::int64_t count, std::int64_t longest) const {
    if (longest == 0) return;
    on_threads(threads, count, ceil_div(grain_bytes, longest), [&](std::int64_t first, std::int64_t last) {
      for (std::int64_t i = first; i < last; ++i) copy_bytes(exec, runs[i].to, runs[i].from, runs[i].bytes);
    });
  }

  static void multiply([[maybe_unused]] const matrix_product<float>& p) {
#ifndef HMOE_WITHOUT_OPENBLAS
    cblas_sgemm(CblasRowMajor, p.transpose_a ? CblasTrans : CblasNoTrans,
                p.transpose_b ? CblasTrans : CblasNoTrans, p.rows, p.columns, p.inner, 1, p.a, p.a_stride(),
                p.b, p.b_stride(), p.accumulate ? 1 : 0, p.c, p.columns);
#endif
  }
  static std::function<void()> capture(const std::function<void()>& /*work*/) {
    refuse("--graph needs --device cuda.");
  }
};

}  // namespace

layer_findings compare_on_host(rank_context& context, const layer_settings& settings) {
#ifdef HMOE_WITHOUT_OPENBLAS
  if (settings.expert_width > 0)
    refuse("--expert-width needs --device cuda here, because this program was built without OpenBLAS.");
#else
  // One rank sets it for all the threads of its process.
  if (!context.settings().ranks_are_threads() || context.rank() == 0)
    openblas_set_num_threads(context.settings().threads);
#endif
  return compare(host_device{.threads = context.settings().threads}, context, settings);
}

}  // namespace hmoe::bench
