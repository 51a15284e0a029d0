// hmoe-alltoall: the dense all-to-all, with nccl-tests' flags and columns.
#include <cstdio>

#include "alltoall/settings.hpp"
#include "common/report.hpp"
#include "common/timing.hpp"
#include "common/tool.hpp"

namespace hmoe::bench {
namespace {

void print_row(const sweep_result& result, int ranks) {
  constexpr double bytes_per_microsecond_in_gigabytes_per_second = 1e3;
  const double algorithm_bandwidth =
      static_cast<double>(result.bytes) / result.time_us / bytes_per_microsecond_in_gigabytes_per_second;
  const std::string name =
      result.chosen.empty() ? result.algorithm : result.algorithm + " (" + result.chosen + ")";
  std::printf("%12lld  %-14s %12.2f %9.3f %9.3f %8lld\n", static_cast<long long>(result.bytes), name.c_str(),
              result.time_us, algorithm_bandwidth, algorithm_bandwidth * (ranks - 1) / ranks,
              static_cast<long long>(result.wrong));
  std::fflush(stdout);
}

json to_json(const sweep_settings& settings) {
  return {{"minbytes", settings.least_bytes}, {"maxbytes", settings.most_bytes},
          {"stepfactor", settings.factor},    {"iterations", settings.iterations},
          {"warmup", settings.warmup},        {"checked", settings.check != 0}};
}

exit_status run(rank_context& context, const sweep_settings& settings) {
  if (context.rank() == 0) {
    std::printf("# %d ranks on %d nodes, %s, %s; a size is one rank's send buffer\n", context.size(),
                context.nodes().nodes(), context.settings().transport.c_str(),
                context.settings().device.c_str());
    std::printf("# %10s  %-14s %12s %9s %9s %8s\n", "size", "algorithm", "time", "algbw", "busbw", "wrong");
    std::printf("# %10s  %-14s %12s %9s %9s %8s\n", "(B)", "", "(us)", "(GB/s)", "(GB/s)",
                settings.check != 0 ? "(B)" : "(off)");
  }
  json results = json::array();
  std::int64_t wrong = 0;
  const sweep_sink report = [&](const sweep_result& result) {
    if (context.rank() == 0) print_row(result, context.size());
    json& entry = results.emplace_back(json{{"algorithm", result.algorithm},
                                            {"bytes", result.bytes},
                                            {"time_us", result.time_us},
                                            {"wrong", result.wrong}});
    if (!result.chosen.empty()) entry.update({{"chosen", result.chosen}, {"reason", result.reason}});
    wrong += result.wrong;
  };
#if HMOE_WITH_CUDA
  if (context.settings().on_gpu()) sweep_on_gpu(context, settings, report);
#endif
  if (!context.settings().on_gpu()) sweep_on_host(context, settings, report);
  if (results.empty()) refuse("no size from -b to -e gives each of ", context.size(), " ranks a byte.");
  write_report(context, {{"settings", to_json(settings)}, {"results", results}});
  return wrong == 0 ? success : failure;
}

}  // namespace
}  // namespace hmoe::bench

int main(int argc, char** argv) {
  using namespace hmoe::bench;
  return guarded_main([&] {
    sweep_settings settings;
    tool command("hmoe-alltoall",
                 "Times the dense all-to-all. The algorithm native is MPI_Alltoall, or NCCL's own.",
                 {"native"});
    CLI::App& flags = command.flags();
    const auto sizes = CLI::Range(std::int64_t{1}, hmoe::limits::bytes);
    flags.add_option("-b,--minbytes", settings.least_bytes, "The smallest send buffer, such as 8 or 64K")
        ->transform(CLI::AsSizeValue(false))
        ->check(sizes)
        ->capture_default_str();
    flags.add_option("-e,--maxbytes", settings.most_bytes, "The largest")
        ->transform(CLI::AsSizeValue(false))
        ->check(sizes)
        ->capture_default_str();
    flags.add_option("-f,--stepfactor", settings.factor, "From one size to the next")
        ->check(CLI::Range(std::int64_t{2}, hmoe::limits::bytes))
        ->capture_default_str();
    command.add_timing_flags(settings.iterations, settings.warmup, settings.check);
    const auto prepare = [&](invocation& mine) {
      if (settings.least_bytes > settings.most_bytes)
        refuse("-b is ", settings.least_bytes, ", which is more than -e, ", settings.most_bytes, ".");
      mine.settings.update(to_json(settings));
    };
    return command.run(argc, argv, prepare, [&](rank_context& context) { return run(context, settings); });
  });
}
