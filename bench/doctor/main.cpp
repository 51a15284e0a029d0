// hmoe-doctor: checks a job's environment, and says what to do about each thing that is wrong.
#include <array>
#include <iomanip>
#include <iostream>
#include <optional>

#include "common/tool.hpp"
#include "doctor/exchange.hpp"
#include "doctor/facts_json.hpp"

#if HMOE_WITH_MPI && HMOE_WITH_NCCL
#include <hmoe/transport/nccl_over_mpi.hpp>
#endif

namespace hmoe::doctor {
namespace {

/// Two inboxes of about 8,000 rows of 7,168 bfloat16s.
constexpr std::int64_t usual_window_bytes = std::int64_t{256} << 20;
/// A tebibyte, which stays within 64 bits when multiplied by the ranks.
constexpr std::int64_t most_window_bytes = std::int64_t{1} << 40;

const char* label(severity level) {
  return std::array{"ok", "warning", "PROBLEM"}.at(static_cast<int>(level));
}

void print(const findings& found) {
  constexpr int label_width = 9;
  constexpr int topic_width = 12;
  for (const auto& [level, topic, what, remedy] : found) {
    std::cout << std::left << std::setw(label_width) << label(level) << std::setw(topic_width) << topic
              << what << '\n';
    if (!remedy.empty())
      std::cout << std::string(label_width + topic_width, ' ') << "Remedy: " << remedy << '\n';
  }
  std::cout.flush();
}

void conclude(const bench::rank_context& context, const std::vector<rank_facts>& facts,
              const findings& found) {
  std::cout << (has_problem(found) ? "The job would fail.\n" : "The job should run.\n") << std::flush;
  bench::json listed = bench::json::array();
  for (const auto& [level, topic, what, remedy] : found) {
    listed.push_back({{"severity", level == severity::problem ? "problem" : label(level)},
                      {"topic", topic},
                      {"what", what},
                      {"remedy", remedy}});
  }
  bench::write_report(context,
                      {{"ok", !has_problem(found)}, {"findings", listed}, {"ranks", nlohmann::json(facts)}});
}

void exchange(const bench::rank_context& context, const intent& job, findings& found) {
  const exchange_options options = context.exchange(job.scheme);
  const bench::transport_pointer& given = context.transport();
#if HMOE_WITH_MPI && HMOE_WITH_NCCL
  std::optional<nccl_over_mpi_transport> nccl;
  if (job.transport == "nccl" && std::holds_alternative<mpi_transport*>(given))
    nccl.emplace(MPI_COMM_WORLD, nccl_options{.timeout = options.timeout});
  const bench::transport_pointer transport = nccl ? static_cast<nccl_transport*>(&*nccl) : given;
#else
  const bench::transport_pointer transport = given;
#endif
#if HMOE_WITH_CUDA
  if (job.on_gpu) return check_exchange_on_gpu(transport, options, found);
#endif
  check_exchange(host_executor(), transport, options, found);
}

bench::exit_status examine(const bench::rank_context& context, std::int64_t window_bytes) {
  const bench::job_settings& settings = context.settings();
  const intent job{.machines = context.real_nodes(),
                   .nodes = context.nodes(),
                   .transport = settings.transport,
                   .on_gpu = settings.on_gpu() || settings.transport == "nccl",
                   .scheme = bench::algorithm_named(settings.algorithms.front()),
                   .window_bytes = window_bytes};
  const std::vector<rank_facts> facts = gather_facts(context);
  findings found = diagnosis(job, facts).all();
  if (context.rank() == 0) print(found);

  findings exchanged;
  std::optional<error> failure;
  try {
    if (has_problem(found))
      exchanged.push_back(
          {severity::warning, "exchange", "not tried.", "Mend the problems above, and run this again."});
    else
      exchange(context, job, exchanged);
  } catch (const error& trouble) {
    failure.emplace(errc::backend, "the checked exchange failed: " + bench::cause_of(trouble));
    exchanged.push_back(
        {severity::problem, "exchange", bench::cause_of(trouble),
         "Check the named ranks, and the firewall and routes between them. Name the network to use with "
         "NCCL_SOCKET_IFNAME or UCX_NET_DEVICES, or with --mca btl_tcp_if_include for Open MPI."});
  }
  found.insert(found.end(), exchanged.begin(), exchanged.end());
  if (context.rank() == 0) {
    print(exchanged);
    conclude(context, facts, found);
  }
  // The transport is past use, and so is the launcher's last barrier.
  if (failure) throw error(*failure);
  return has_problem(found) ? bench::failure : bench::success;
}

}  // namespace
}  // namespace hmoe::doctor

int main(int argc, char** argv) {
  return hmoe::bench::guarded_main([&] {
    hmoe::bench::tool tool(
        "hmoe-doctor",
        "Checks a job's nodes, versions, GPUs, limits and links. Start it as you start the job, "
        "with the job's transport, device and algorithm. Exits 1 if the job would fail.");
    std::int64_t window_bytes = hmoe::doctor::usual_window_bytes;
    tool.flags()
        .add_option("--window-bytes", window_bytes, "The shared memory that each rank's inboxes will need")
        ->transform(CLI::AsSizeValue(false))
        ->check(CLI::Range(std::int64_t{0}, hmoe::doctor::most_window_bytes))
        ->default_str("256M");
    tool.settings().starts_gpus = false;
    const auto prepare = [&](hmoe::bench::invocation& mine) { mine.settings["window_bytes"] = window_bytes; };
    return tool.run(argc, argv, prepare, [&](hmoe::bench::rank_context& context) {
      return hmoe::doctor::examine(context, window_bytes);
    });
  });
}
