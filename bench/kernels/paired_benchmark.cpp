#include "kernels/paired_benchmark.hpp"

#include <benchmark/benchmark.h>

#include <algorithm>
#include <exception>
#include <stdexcept>
#include <utility>
#include <vector>

namespace hmoe::bench {
namespace {

bool failed = false;

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

void time_and_check(benchmark::State& state, comparison reported, const paired_benchmark& pair) {
  std::vector<double> ratios;
  for ([[maybe_unused]] auto iteration : state) {
    const double reference_seconds = pair.reference();
    const double seconds = pair.work();
    state.SetIterationTime(seconds);
    ratios.push_back(reported.more_is_better ? reference_seconds / seconds : seconds / reference_seconds);
  }
  if (!pair.is_right()) throw std::runtime_error("the result is wrong");
  state.counters[reported.counter] = median(ratios);
  for (const auto& [name, value] : pair.counters) state.counters[name] = value;
  if (pair.bytes > 0) state.SetBytesProcessed(state.iterations() * pair.bytes);
}

}  // namespace

void add_benchmark(const suite_settings& settings, const std::string& name, comparison reported,
                   std::function<paired_benchmark()> prepare) {
  const auto run = [reported, prepare = std::move(prepare)](benchmark::State& state) {
    try {
      time_and_check(state, reported, prepare());
    } catch (const std::exception& trouble) {
      failed = true;
      state.SkipWithError(trouble.what());
    }
  };
  // A fixed count, because the library would choose one from the work's time alone, and prepare it
  // repeatedly.
  benchmark::RegisterBenchmark(name.c_str(), run)
      ->UseManualTime()
      ->Iterations(settings.quick ? 1 : settings.iterations)
      ->Unit(benchmark::kMicrosecond);
}

bool any_benchmark_failed() { return failed; }

}  // namespace hmoe::bench
