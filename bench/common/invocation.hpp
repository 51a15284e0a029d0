// What one process was asked to do. mpirun can give each rank its own program, flags and files.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/report.hpp"

namespace hmoe::bench {

struct invocation {
  /// The tool's name, followed by --help or --version if that is all it was asked.
  std::string program;
  /// Why this process cannot run.
  std::optional<error> mistake{};
  /// What must be equal on all ranks: values with their defaults filled in, and checksums of the inputs.
  json settings = json::object();
  /// Paths that rank 0 writes, by flag. Other ranks may leave them empty, but not name others.
  std::map<std::string, std::string> outputs{};
};

/// All of it as one text, to send to the other ranks.
std::string describe(const invocation& mine);
/// From each rank's description: the first reason why the ranks cannot run together, if there is one.
std::optional<error> first_difference(const std::vector<std::string>& descriptions);

/// Collective over the processes that mpirun started, if any. Unless they all can run, and alike, it prints
/// one message and gives the exit status. It leaves MPI running if `job` has MPI's ranks and is to be
/// launched.
std::optional<int> compare_invocations(const invocation& mine, const job_settings& job, bool will_launch);

}  // namespace hmoe::bench
