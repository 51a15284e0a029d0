// A tool's command line. CLI11 is slow to compile, so only a tool's main.cpp includes this.
#pragma once

#include <CLI/CLI.hpp>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "common/invocation.hpp"
#include "common/job.hpp"

namespace hmoe::bench {

/// Runs once in each process, after parsing. It checks a tool's own flags, reads its files, and adds to the
/// invocation whatever the ranks must agree on.
using preparation = std::function<void(invocation&)>;

/// Parses and prepares, and then compares the result with the other ranks'. Gives the exit status if that is
/// all there is to do: after a mistake, a difference, --help or --version.
std::optional<int> parse_and_compare(CLI::App& flags, int argc, char** argv, const job_settings& job,
                                     const preparation& prepare);

/// Refuses an output, named by `flag`, that is the file or folder `input` under any name.
void refuse_overwriting(const char* flag, const std::filesystem::path& output,
                        const std::filesystem::path& input);

class tool {
 public:
  /// Adds the common flags. A tool with `more_algorithms` is a benchmark, and takes a list.
  tool(const std::string& name, const std::string& description,
       const std::vector<std::string>& more_algorithms = {});

  CLI::App& flags() { return app_; }
  job_settings& settings() { return settings_; }
  /// nccl-tests' `-n`, `-w` and `-c`.
  void add_timing_flags(int& iterations, int& warmup, int& check);

  /// Parses, prepares, starts the ranks and runs `body` on each. It prints one message for a failure, however
  /// many ranks had it, and returns the exit status.
  int run(int argc, char** argv, const preparation& prepare, const rank_main& body);

 private:
  void check_settings();

  CLI::App app_;
  job_settings settings_;
};

/// For `main`: also covers a failure while the flags are being declared.
int guarded_main(const std::function<int()>& body) noexcept;

}  // namespace hmoe::bench
