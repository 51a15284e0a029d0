// What each rank finds out about its own process, machine and GPU.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace hmoe::bench {
class rank_context;
}

namespace hmoe::doctor {

struct gpu_facts {
  std::string trouble{};  ///< Why the GPU cannot be used, with a remedy; empty if it can.
  std::string name{};     ///< Empty if there is none.
  std::string bus_id{};
  int architecture = 0;  ///< 90 for sm_90.
  bool exclusive = false;
  std::int64_t total_bytes = 0;
  std::int64_t used_bytes = 0;
  std::vector<std::string>
      unreachable{};  ///< Bus ids of the visible GPUs to which it lacks peer access or atomics.
};

struct rank_facts {
  std::map<std::string, std::string> versions{};
  int cores = 0;
  std::int64_t open_files = 0;
  std::int64_t open_file_limit = 0;
  std::int64_t free_shared_bytes = 0;
  std::int64_t total_shared_bytes = 0;
  std::string nccl_host_id{};
  gpu_facts gpu{};
};

/// Collective. Every rank's facts; makes this rank's GPU current, if it has one.
std::vector<rank_facts> gather_facts(const bench::rank_context& context);

}  // namespace hmoe::doctor
