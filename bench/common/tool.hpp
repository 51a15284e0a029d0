// A tool's command line. Keep this header away from nvcc, which is slow on CLI11.
#pragma once

#include <CLI/CLI.hpp>
#include <functional>
#include <string>
#include <vector>

#include "common/job.hpp"

namespace hmoe::bench {

class tool {
 public:
  /// Adds the common flags. A tool with `more_algorithms` is a benchmark, and takes a list.
  tool(const std::string& name, const std::string& description,
       const std::vector<std::string>& more_algorithms = {});

  CLI::App& flags() { return app_; }
  job_settings& settings() { return settings_; }
  /// nccl-tests' `-n`, `-w` and `-c`.
  void add_timing_flags(int& iterations, int& warmup, int& check);

  /// `step` runs once in each process, after parsing and before the ranks start. It checks the tool's own
  /// flags, and reads its files.
  void prepare_with(std::function<void()> step) { prepare_ = std::move(step); }

  /// Parses, starts the ranks and runs `body` on each. It prints one message for a failure, however many
  /// ranks had it, and returns the exit status.
  int run(int argc, char** argv, const rank_main& body);

 private:
  void check_settings();

  CLI::App app_;
  job_settings settings_;
  std::function<void()> prepare_ = [] {};
};

/// For `main`: also covers a failure while the flags are being declared.
int guarded_main(const std::function<int()>& body) noexcept;

}  // namespace hmoe::bench
