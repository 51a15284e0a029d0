#include "common/report.hpp"

#include <sys/utsname.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#if HMOE_WITH_CUDA
#include <cuda_runtime_api.h>
#endif

namespace hmoe::bench {
namespace {

std::string processor_name() {
  std::ifstream facts("/proc/cpuinfo");
  for (std::string line; std::getline(facts, line);) {
    if (line.starts_with("model name")) return line.substr(std::min(line.find(':') + 2, line.size()));
  }
  return "unknown";
}

json machine([[maybe_unused]] const rank_context& context) {
  utsname system{};
  uname(&system);
  json facts{{"cpu", processor_name()},
             {"cores", std::thread::hardware_concurrency()},
             {"system", text(system.sysname, " ", system.release, " ", system.machine)},
             {"hosts", context.real_nodes().nodes()}};
#if HMOE_WITH_CUDA
  int device = 0;
  cudaDeviceProp gpu{};
  if (context.settings().on_gpu() && cudaGetDevice(&device) == cudaSuccess &&
      cudaGetDeviceProperties(&gpu, device) == cudaSuccess)
    facts["gpu"] = gpu.name;
#endif
  return facts;
}

json common_settings(const rank_context& context) {
  const job_settings& job = context.settings();
  std::vector<std::size_t> layout(context.nodes().nodes());
  for (int node = 0; node < context.nodes().nodes(); ++node)
    layout[node] = context.nodes().ranks_of(node).size();
  const exchange_options exchange = context.exchange(algorithm::automatic);
  return {{"command", job.command},
          {"transport", job.transport},
          {"device", job.device},
          {"ranks", context.size()},
          {"layout", layout},
          {"threads", job.threads},
          {"timeout", job.timeout},
          {"windows", exchange.windows},
          {"message_bytes", exchange.network_message_bytes},
          {"costs",
           {{"calibrated", job.calibrate},
            {"network_message_seconds", exchange.costs.network_message_seconds},
            {"network_bytes_per_second", exchange.costs.network_bytes_per_second},
            {"local_message_seconds", exchange.costs.local_message_seconds},
            {"local_bytes_per_second", exchange.costs.local_bytes_per_second},
            {"parallel_speedup", exchange.costs.parallel_speedup}}}};
}

}  // namespace

std::string library_version() {
  return text(HMOE_VERSION_MAJOR, ".", HMOE_VERSION_MINOR, ".", HMOE_VERSION_PATCH);
}

json versions() {
  json all{{"hmoe", library_version()}, {"compiler", __VERSION__}};
  [[maybe_unused]] int number = 0;
#if HMOE_WITH_MPI
  std::string mpi(MPI_MAX_LIBRARY_VERSION_STRING, '\0');
  MPI_Get_library_version(mpi.data(), &number);
  all["mpi"] = mpi.substr(0, mpi.find_first_of(std::string_view(",\n\0", 3)));
#endif
#if HMOE_WITH_UCX
  all["ucx"] = ucp_get_version_string();
#endif
#if HMOE_WITH_CUDA
  all["cuda"] = CUDART_VERSION;
  if (cudaDriverGetVersion(&number) == cudaSuccess) all["driver"] = number;
#endif
#if HMOE_WITH_NCCL
  if (ncclGetVersion(&number) == ncclSuccess) all["nccl"] = number;
#endif
  return all;
}

json rank_to_rank(const traffic& sent, int ranks) {
  std::vector<std::vector<std::int64_t>> bytes(ranks, std::vector<std::int64_t>(ranks));
  for (const link_traffic& link : sent.links) bytes[link.from][link.to] = link.bytes + link.window_bytes;
  return bytes;
}

void write_report(const rank_context& context, const json& fields) {
  const std::string& path = context.settings().json;
  if (context.rank() != 0 || path.empty()) return;
  json report{
      {"machine", machine(context)}, {"versions", versions()}, {"settings", common_settings(context)}};
  report.update(fields, true);
  // A device, pipe or link must be written through, not replaced.
  const std::filesystem::file_status existing = std::filesystem::symlink_status(path);
  const bool replace = !std::filesystem::exists(existing) || std::filesystem::is_regular_file(existing);
  const std::string draft = replace ? text(path, ".", getpid(), ".part") : path;
  std::ofstream file(draft);
  file << report.dump(2, ' ', false, json::error_handler_t::replace) << '\n';
  file.close();
  if (!file) {
    const std::string cause = std::generic_category().message(errno);
    if (replace) std::filesystem::remove(draft);
    throw error(errc::backend, text("could not write ", path, ": ", cause, "."));
  }
  if (replace) std::filesystem::rename(draft, path);
}

}  // namespace hmoe::bench
