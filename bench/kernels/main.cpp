// hmoe-kernels: times the gates, the plan, the row kernels and the layout transforms.
#include <benchmark/benchmark.h>

#include <fstream>
#include <iostream>

#include "common/report.hpp"
#include "common/tool.hpp"
#include "kernels/paired_benchmark.hpp"

namespace hmoe::bench {
namespace {

constexpr const char* kernels_footer =
    R"(Each row gives the time, and a median ratio to a reference that ran in turn with it:
  vs_top_k       time over that of plain top-k at the same shape
  vs_gate        time over that of the gate alone
  speedup        over softmax, std::partial_sort and std::stable_sort; for a format, over bfloat16's dispatch
  time_growth    time over that with a tenth of the tokens or experts; memory_growth likewise
  of_copy_rate   rate over that of a copy which reads and writes as many bytes
Google Benchmark's flags apply too, such as --benchmark_filter=REGEX and --benchmark_list_tests.)";

struct kernels_request {
  suite_settings suite;
  std::string device;
  std::string json;
};

void add_flags(CLI::App& flags, kernels_request& asked) {
  flags.set_version_flag("--version", "hmoe-kernels " + library_version());
  flags.add_option("--device", asked.device, "Only this one; by default the host, and a GPU if there is one")
      ->check(CLI::IsMember({"host", "cuda"}));
  flags.add_option("-n,--iters", asked.suite.iterations, "Timed samples of each benchmark")
      ->check(CLI::PositiveNumber)
      ->capture_default_str();
  flags.add_flag("--quick", asked.suite.quick, "Tiny sizes, which check results and measure nothing");
  flags.add_option("--json", asked.json, "Also write the results to this file");
  flags.allow_extras()->footer(kernels_footer);
}

/// Gives Google Benchmark the flags that are not ours.
void pass_on(std::vector<std::string> words, const std::string& json) {
  static std::string program = "hmoe-kernels";  // the library keeps the pointer
  if (!json.empty()) {
    if (!std::ofstream(json, std::ios::app)) refuse("--json: cannot write ", json, ".");
    words.push_back("--benchmark_out=" + json);
  }
  std::vector<char*> arguments{program.data()};
  for (std::string& word : words) arguments.push_back(word.data());
  int left = static_cast<int>(arguments.size());
  benchmark::Initialize(&left, arguments.data());
  if (left > 1) refuse("unknown argument ", arguments[1], "; see --help.");
  benchmark::AddCustomContext("versions", versions().dump());
}

/// Gives whether there is a GPU to run them on. Only `required` makes its absence an error.
bool try_gpu_benchmarks([[maybe_unused]] const suite_settings& suite, bool required) {
#if HMOE_WITH_CUDA
  try {
    add_gpu_benchmarks(suite);
    return true;
  } catch (const error& absent) {
    if (required) throw;
    std::cerr << "hmoe: skipping the GPU benchmarks. " << cause_of(absent) << '\n';
  }
#else
  if (required) refuse("--device is cuda, but this program was built without CUDA.");
#endif
  return false;
}

int run_kernels(int argc, char** argv) {
  CLI::App flags("Times hmoe's kernels, each beside its limit or baseline, and checks their results.",
                 "hmoe-kernels");
  kernels_request asked;
  add_flags(flags, asked);
  const auto prepare = [&](invocation& mine) {
    pass_on(flags.remaining(), asked.json);
    mine.settings = {{"device", asked.device.empty() ? "all" : asked.device},
                     {"iterations", asked.suite.iterations},
                     {"quick", asked.suite.quick},
                     {"Google Benchmark's flags", flags.remaining()}};
  };
  job_settings alone;
  alone.ranks = 1;
  if (const std::optional<int> status = parse_and_compare(flags, argc, argv, alone, prepare)) return *status;
  if (asked.device != "cuda") add_host_benchmarks(asked.suite);
  const bool skipped = asked.device != "host" && !try_gpu_benchmarks(asked.suite, asked.device == "cuda");
  const bool matched = benchmark::RunSpecifiedBenchmarks() > 0;
  benchmark::ClearRegisteredBenchmarks();  // they hold GPU memory, which must go before the runtime does
  if (!matched && !skipped) return bad_usage;
  return any_benchmark_failed() ? failure : success;
}

}  // namespace
}  // namespace hmoe::bench

int main(int argc, char** argv) {
  return hmoe::bench::guarded_main([&] { return hmoe::bench::run_kernels(argc, argv); });
}
