#include "doctor/facts.hpp"

#include <sys/resource.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <limits>

#include "common/launch.hpp"
#include "doctor/facts_json.hpp"

#if HMOE_WITH_CUDA
#include "common/cuda_error.hpp"
#endif

namespace hmoe::doctor {
namespace {

#if HMOE_WITH_CUDA
std::string bus_id_of(int device) {
  std::string id(sizeof "00000000:00:00.0", '\0');
  bench::check_cuda(cudaDeviceGetPCIBusId(id.data(), static_cast<int>(id.size()), device),
                    "to query the GPU");
  return id.substr(0, id.find('\0'));
}

/// What needs no context comes first, so that a busy GPU is still described.
void examine_gpu(int position, gpu_facts& gpu) {
  const int count = bench::gpu_count();
  if (count == 0) bench::check_cuda(cudaErrorNoDevice, "to find a GPU");
  const int device = position % count;
  cudaDeviceProp properties{};
  int mode = cudaComputeModeDefault;
  bench::check_cuda(cudaGetDeviceProperties(&properties, device), "to query the GPU");
  bench::check_cuda(cudaDeviceGetAttribute(&mode, cudaDevAttrComputeMode, device), "to query the GPU");
  gpu.name = properties.name;
  gpu.bus_id = bus_id_of(device);
  gpu.architecture = properties.major * 10 + properties.minor;
  gpu.exclusive = mode != cudaComputeModeDefault;
  gpu.total_bytes = static_cast<std::int64_t>(properties.totalGlobalMem);
  for (int other = 0; other < count; ++other) {
    int reachable = 1;
    if (other != device)
      bench::check_cuda(cudaDeviceCanAccessPeer(&reachable, device, other), "to query peer access");
    if (other != device && reachable != 0) {
      bench::check_cuda(
          cudaDeviceGetP2PAttribute(&reachable, cudaDevP2PAttrNativeAtomicSupported, device, other),
          "to query peer access");
    }
    if (reachable == 0) gpu.unreachable.push_back(bus_id_of(other));
  }
  bench::choose_gpu(position);
  std::size_t unused = 0;
  std::size_t total = 0;
  bench::check_cuda(cudaMemGetInfo(&unused, &total), "to start on a GPU");
  gpu.used_bytes = static_cast<std::int64_t>(total - unused);
}
#else
void examine_gpu(int /*position*/, gpu_facts& /*gpu*/) {
  throw error(errc::backend, "this program was built without CUDA. For GPUs, build it where nvcc is found.");
}
#endif

rank_facts examine_self(int position) {
  rank_facts facts;
  const bench::json versions = bench::versions();
  for (const auto& [name, version] : versions.items())
    facts.versions[name] = version.is_string() ? version.get<std::string>() : version.dump();
  facts.cores = static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN));
  if (const char* const id = std::getenv("NCCL_HOSTID")) facts.nccl_host_id = id;
  try {
    examine_gpu(position, facts.gpu);
  } catch (const error& failure) {
    facts.gpu.trouble = bench::cause_of(failure);
  }

  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  facts.open_file_limit =
      static_cast<std::int64_t>(std::min<rlim_t>(files.rlim_cur, std::numeric_limits<std::int32_t>::max()));
  std::error_code unlisted;
  const std::filesystem::directory_iterator listing("/proc/self/fd", unlisted);
  facts.open_files =
      unlisted == std::errc::too_many_files_open ? facts.open_file_limit : std::distance(listing, {});
  struct statvfs space{};
  if (statvfs("/dev/shm", &space) == 0) {
    // A tmpfs without a size reports no blocks at all.
    const auto bytes = [&](fsblkcnt_t blocks) {
      return space.f_blocks == 0 ? limits::bytes : static_cast<std::int64_t>(blocks * space.f_frsize);
    };
    facts.free_shared_bytes = bytes(space.f_bavail);
    facts.total_shared_bytes = bytes(space.f_blocks);
  }
  return facts;
}

}  // namespace

std::vector<rank_facts> gather_facts(const bench::rank_context& context) {
  const nlohmann::json mine = examine_self(context.real_nodes().local_index(context.rank()));
  const std::string sent = mine.dump(-1, ' ', false, bench::json::error_handler_t::replace);
  const auto gather = [&](auto* world) {
    return bench::gather_over_few_connections(*world, sent, bench::time_span(context.settings().timeout),
                                              context.real_nodes());
  };
  std::vector<rank_facts> all;
  for (const std::string& facts : std::visit(gather, context.transport()))
    all.push_back(nlohmann::json::parse(facts).get<rank_facts>());
  return all;
}

}  // namespace hmoe::doctor
