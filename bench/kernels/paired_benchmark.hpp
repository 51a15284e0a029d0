// Every benchmark is a pair: some work, timed in turn with its limit or baseline, and then checked.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>

namespace hmoe::bench {

/// Runs some work once, and gives its seconds.
using timer = std::function<double()>;

/// The three functions own whatever they work on.
struct paired_benchmark {
  timer work;
  timer reference;
  std::function<bool()> is_right;  ///< Looks at what `work` last wrote.
  std::int64_t bytes = 0;          ///< That must be read and written, if memory is the limit.
  std::map<std::string, double> counters{};
};

/// How the two times are reported.
struct comparison {
  const char* counter;
  bool more_is_better;
};

inline constexpr comparison time_vs_top_k{"vs_top_k", false};
inline constexpr comparison time_vs_gate{"vs_gate", false};
inline constexpr comparison time_growth{"time_growth", false};
inline constexpr comparison speedup{"speedup", true};
inline constexpr comparison share_of_copy_rate{"of_copy_rate", true};

struct suite_settings {
  int iterations = 21;
  bool quick = false;

  /// With `quick`, enough for several GPU blocks and few enough for a simulator.
  std::int64_t tokens(std::int64_t wanted) const { return quick ? wanted / 512 + 2 : wanted; }
};

/// Registers a benchmark. `prepare` runs only if it is selected.
void add_benchmark(const suite_settings& settings, const std::string& name, comparison reported,
                   std::function<paired_benchmark()> prepare);
/// Whether any has thrown, or given a wrong result.
bool any_benchmark_failed();

void add_host_benchmarks(const suite_settings& settings);
void add_scaling_benchmarks(const suite_settings& settings);
/// Throws if there is no GPU.
void add_gpu_benchmarks(const suite_settings& settings);

}  // namespace hmoe::bench
