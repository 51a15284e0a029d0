// The JSON file of a run. nlohmann/json is slow to compile, so keep this header out of timed sources.
#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "common/job.hpp"

namespace hmoe::bench {

using json = nlohmann::ordered_json;

std::string library_version();
/// Of hmoe, the compiler, MPI, CUDA, the driver and NCCL, as far as they are built in.
json versions();

/// Bytes from each rank to each, in messages and through windows.
json rank_to_rank(const traffic& sent, int ranks);

/// On rank 0, if `--json` was given: writes `fields` with the machine, versions and settings, whole or not at
/// all. The tool's own `settings`, if any, are merged with the common ones.
void write_report(const rank_context& context, const json& fields);

}  // namespace hmoe::bench
