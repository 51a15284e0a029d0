// Facts travel between ranks, and go into the report, as JSON.
#pragma once

#include "common/report.hpp"
#include "doctor/facts.hpp"

namespace hmoe::doctor {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(gpu_facts, trouble, name, bus_id, architecture, exclusive, total_bytes,
                                   used_bytes, unreachable)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(rank_facts, versions, cores, open_files, open_file_limit,
                                   free_shared_bytes, total_shared_bytes, nccl_host_id, gpu)

}  // namespace hmoe::doctor
