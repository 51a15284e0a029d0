#include "common/tool.hpp"

#include <filesystem>
#include <iostream>
#include <sstream>

#include "common/launch.hpp"
#include "common/report.hpp"

namespace hmoe::bench {
namespace {

/// More threads or processes than this on one machine is a typing mistake.
constexpr int most_local_ranks = 1024;
/// Every rank gathers every sample.
constexpr int most_iterations = 1'000'000;
/// In seconds: a week, which is the longest that the library takes.
constexpr double longest_timeout = 7 * 24 * 3600;

void require_built_in(const job_settings& job) {
  const auto lacks = [](const char* what, const char* instead) {
    refuse("this program was built without ", what, "; use ", instead, ".");
  };
  if (job.on_gpu() && !HMOE_WITH_CUDA) lacks("CUDA", "--device host with --transport mpi or threads");
  if (job.transport == "nccl" && !HMOE_WITH_NCCL) lacks("NCCL", "--transport mpi or threads");
  if (job.transport == "ucx" && !HMOE_WITH_UCX) lacks("UCX", "--transport mpi or threads");
  if (job.ranks == 0 && !HMOE_WITH_MPI) lacks("MPI", "--transport threads --ranks N");
}

/// Ranks may differ in their timeouts and threads, as their machines do.
json shared_settings(const job_settings& job) {
  return {{"transport", job.transport},
          {"ranks", job.ranks},
          {"device", job.device},
          {"layout", job.layout},
          {"algorithm", job.algorithms},
          {"windows", !job.no_windows},
          {"message_bytes", job.message_bytes},
          {"calibrate", job.calibrate}};
}

}  // namespace

std::optional<int> parse_and_compare(CLI::App& flags, int argc, char** argv, const job_settings& job,
                                     const preparation& prepare) {
  invocation mine{.program = flags.get_name()};
  std::ostringstream answer;
  bool will_launch = false;
  try {
    flags.parse(argc, argv);
    prepare(mine);
    will_launch = true;
  } catch (const CLI::Success& request) {
    mine.program += request.get_name() == "CallForVersion" ? " --version" : " --help";
    flags.exit(request, answer);
  } catch (const CLI::ParseError& mistake) {
    mine.mistake.emplace(errc::invalid_argument, text(mistake.what(), "; see --help."));
  } catch (const error& mistake) {
    mine.mistake = mistake;
  } catch (const std::bad_alloc&) {
    mine.mistake.emplace(errc::out_of_memory, "out of host memory.");
  } catch (const std::exception& mistake) {
    mine.mistake.emplace(errc::backend, mistake.what());
  }
  // Without a launch, the flags may have been read but not checked.
  if (const auto status = compare_invocations(mine, will_launch ? job : job_settings(), will_launch))
    return status;
  if (will_launch) return std::nullopt;
  if (mpirun_rank() == 0) std::cout << answer.str();
  return success;
}

void refuse_overwriting(const char* flag, const std::filesystem::path& output,
                        const std::filesystem::path& input) {
  std::error_code absent;
  // The path may reach the input through a folder that is yet to be made, and "..".
  if (std::filesystem::equivalent(std::filesystem::weakly_canonical(output, absent), input, absent))
    refuse(flag, " would overwrite the input ", input.string(), "; name another place.");
}

tool::tool(const std::string& name, const std::string& description,
           const std::vector<std::string>& more_algorithms)
    : app_(description, name) {
  std::vector<std::string> algorithms{"flat", "leader", "rail", "auto"};
  algorithms.insert(algorithms.end(), more_algorithms.begin(), more_algorithms.end());
  app_.set_version_flag("--version", name + " " + library_version());
  app_.add_option("--transport", settings_.transport, "How bytes move; mpi is started by mpirun")
      ->check(CLI::IsMember({"mpi", "threads", "nccl", "ucx"}))
      ->capture_default_str();
  app_.add_option("--ranks", settings_.ranks,
                  "Start this many ranks here, without mpirun: threads, or processes for nccl")
      ->check(CLI::Range(1, most_local_ranks));
  app_.add_option("--device", settings_.device, "Where rows live; host, or cuda with --transport nccl")
      ->check(CLI::IsMember({"host", "cuda"}));
  app_.add_option("--layout", settings_.layout, "Treat the ranks as nodes of these sizes, such as 3,2")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->check(CLI::Range(1, static_cast<int>(limits::ranks)));
  CLI::Option* const algorithm =
      app_.add_option("--algorithm", settings_.algorithms,
                      more_algorithms.empty() ? "The exchange" : "The exchanges to compare, interleaved")
          ->delimiter(',')
          ->allow_extra_args(false)
          ->check(CLI::IsMember(algorithms))
          ->default_str("auto");
  if (more_algorithms.empty()) algorithm->expected(1);
  app_.add_option("--timeout", settings_.timeout, "The deadline of each wait, in seconds")
      ->capture_default_str();
  app_.add_option("--json", settings_.json, "Also write the results to this file");
  app_.add_option("--threads", settings_.threads, "Threads for each rank's host work")
      ->check(CLI::Range(1, most_local_ranks))
      ->capture_default_str();
  app_.add_flag("--no-windows", settings_.no_windows, "Use messages inside a node too");
  app_.add_option("--message-bytes", settings_.message_bytes, "Cut messages between nodes to this size")
      ->transform(CLI::AsSizeValue(false))
      ->check(CLI::Range(std::int64_t{1}, limits::bytes));
  app_.add_flag("--calibrate", settings_.calibrate, "Measure the links first, for auto");
}

void tool::add_timing_flags(int& iterations, int& warmup, int& check) {
  app_.add_option("-n,--iters", iterations, "Timed samples; their median is reported")
      ->check(CLI::Range(1, most_iterations))
      ->capture_default_str();
  app_.add_option("-w,--warmup_iters", warmup, "Untimed ones first")
      ->check(CLI::Range(0, most_iterations))
      ->capture_default_str();
  app_.add_option("-c,--check", check, "1 checks the results, 0 does not")
      ->check(CLI::Range(0, 1))
      ->capture_default_str();
}

void tool::check_settings() {
  if (settings_.device.empty()) settings_.device = settings_.transport == "nccl" ? "cuda" : "host";
  if (!(settings_.timeout > 0 && settings_.timeout <= longest_timeout))
    refuse("timeout is ", settings_.timeout, " s; it must be above 0 and at most ", longest_timeout, " s.");
  if (settings_.transport == "mpi" && settings_.ranks != 0)
    refuse("--ranks is for --transport threads, nccl or ucx; mpirun -n sets the number of MPI ranks.");
  if (settings_.ranks == 0 &&
      (settings_.transport == "threads" || (settings_.transport != "mpi" && !started_by_mpirun()))) {
    settings_.ranks = settings_.layout.empty() ? 1 : topology::from_sizes(settings_.layout).ranks();
    if (settings_.ranks > most_local_ranks)
      refuse("--layout has ", settings_.ranks, " ranks, but at most ", most_local_ranks,
             " can be started here.");
  }
  const std::filesystem::path folder = std::filesystem::path(settings_.json).parent_path();
  if (mpirun_rank() == 0 && !folder.empty() && !std::filesystem::is_directory(folder))
    refuse("--json: there is no folder ", folder.string(), ".");
  if (std::filesystem::is_directory(settings_.json)) refuse("--json: ", settings_.json, " is a folder.");
  require_built_in(settings_);
}

int tool::run(int argc, char** argv, const preparation& prepare, const rank_main& body) {
  settings_.command.assign(argv, argv + argc);
  const std::optional<int> status = parse_and_compare(app_, argc, argv, settings_, [&](invocation& mine) {
    check_settings();
    mine.settings = shared_settings(settings_);
    mine.outputs["--json"] = settings_.json;
    prepare(mine);
  });
  return status ? *status : launch(settings_, body);
}

int guarded_main(const std::function<int()>& body) noexcept {
  try {
    return body();
  } catch (const std::exception& trouble) {
    return announce(trouble);
  }
}

}  // namespace hmoe::bench
