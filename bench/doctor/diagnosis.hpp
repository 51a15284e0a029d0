// From the ranks' facts to findings. Nothing here looks at the machine.
#pragma once

#include <numeric>
#include <set>
#include <string>
#include <vector>

#include <hmoe/exchange/options.hpp>

#include "doctor/facts.hpp"
#include "doctor/finding.hpp"

namespace hmoe::doctor {

/// The job that the user means to run.
struct intent {
  topology machines;
  topology nodes;  ///< The machines, unless --layout says otherwise.
  std::string transport = "mpi";
  bool on_gpu = false;
  algorithm scheme = algorithm::automatic;
  std::int64_t window_bytes = 0;  ///< For each rank.
};

/// Whom a rank exchanges messages with. `automatic` may choose flat.
inline std::set<int> peers_of(const topology& nodes, algorithm scheme, int rank) {
  std::set<int> peers;
  const bool all = scheme == algorithm::flat || scheme == algorithm::automatic;
  for (int other = 0; other < nodes.ranks(); ++other) {
    if (all || nodes.node_of(other) == nodes.node_of(rank)) peers.insert(other);
    // Between nodes, a rank sends to those of its own local index, wrapping around on a smaller node.
    const auto sends = [&](int from, int to) {
      const auto their_ranks = std::ssize(nodes.ranks_of(nodes.node_of(to)));
      return (scheme == algorithm::rail || nodes.local_index(from) == 0) &&
             nodes.local_index(from) % their_ranks == nodes.local_index(to);
    };
    if (!all && (sends(rank, other) || sends(other, rank))) peers.insert(other);
  }
  peers.erase(rank);
  return peers;
}

class diagnosis {
 public:
  diagnosis(const intent& job, const std::vector<rank_facts>& facts) : job_(job), facts_(facts) {
    check_nodes();
    check_versions();
    check_gpus();
    check_open_files();
    check_shared_memory();
  }

  const findings& all() const { return found_; }

 private:
  /// Turing: the oldest that hmoe runs on.
  static constexpr int oldest_architecture = 75;
  /// What a process's own CUDA context may take, generously.
  static constexpr std::int64_t context_bytes = std::int64_t{3} << 29;
  /// A connection takes more descriptors while it is being made than afterwards.
  static constexpr int spare_files = 4;
  /// An estimate: NCCL opens a socket in each direction for each of two channels.
  static constexpr int nccl_files_per_peer = 4;

  int ranks() const { return job_.machines.ranks(); }
  std::string name(const std::vector<int>& some) const {
    return ranks() > 1 && std::ssize(some) == ranks() ? "every rank" : bench::name_ranks(some, job_.machines);
  }
  std::span<const int> neighbours(int rank) const {
    return job_.machines.ranks_of(job_.machines.node_of(rank));
  }

  template <class Describe>
  void report_each(severity level, const char* topic, const char* remedy, const Describe& describe) {
    for (const auto& [said, some] : group_ranks(ranks(), describe))
      found_.push_back({level, topic, name(some) + ": " + said, remedy});
  }

  void check_nodes() {
    std::vector<int> everyone(ranks());
    std::iota(everyone.begin(), everyone.end(), 0);
    found_.push_back({severity::ok, "nodes",
                      bench::text("ranks ", ranks(), ", nodes ", job_.machines.nodes(), ": ",
                                  bench::name_ranks(everyone, job_.machines), ".")});
    report_each(severity::warning, "nodes", "Ranks poll while they wait: start at most one for each core.",
                [&](int rank) {
                  const auto on_machine = std::ssize(neighbours(rank));
                  return on_machine > facts_[rank].cores
                             ? bench::text(on_machine, " ranks share ", facts_[rank].cores, " cores.")
                             : "";
                });
  }

  void check_versions() {
    std::set<std::string> parts;
    for (const rank_facts& facts : facts_) {
      for (const auto& [part, version] : facts.versions) parts.insert(part);
    }
    std::vector<std::string> agreed;
    for (const std::string& part : parts) {
      std::vector<std::string> versions(ranks());
      for (int rank = 0; rank < ranks(); ++rank)
        versions[rank] = facts_[rank].versions.contains(part) ? facts_[rank].versions.at(part) : "none";
      const std::string differences = bench::name_differences(versions);
      if (differences.empty()) {
        agreed.push_back(part + " " + versions[0]);
        continue;
      }
      // Only these put their own formats on the wire.
      const bool fatal = part == "hmoe" || part == job_.transport;
      found_.push_back({fatal ? severity::problem : severity::warning, "versions",
                        part + " differs: " + differences + ".",
                        "Install the same on every node, and check PATH and LD_LIBRARY_PATH there."});
    }
    if (!agreed.empty()) found_.push_back({severity::ok, "versions", bench::join_with_and(agreed) + "."});
  }

  /// How many ranks of the machine have this rank's GPU, and pass the test.
  template <class Test>
  std::int64_t sharers(int rank, const Test& passes) const {
    const gpu_facts& gpu = facts_[rank].gpu;
    return std::ranges::count_if(neighbours(rank), [&](int other) {
      return !gpu.name.empty() && facts_[other].gpu.bus_id == gpu.bus_id && passes(facts_[other]);
    });
  }

  void check_gpus() {
    const severity fatal = job_.on_gpu ? severity::problem : severity::warning;
    const auto gpu = [&](int rank) -> const gpu_facts& { return facts_[rank].gpu; };
    const auto users = [&](int rank) { return sharers(rank, [](const rank_facts&) { return true; }); };
    const auto refused_by_nccl = [&](int rank) {
      const auto same_host = [&](const rank_facts& other) {
        return other.nccl_host_id == facts_[rank].nccl_host_id;
      };
      return job_.transport == "nccl" && sharers(rank, same_host) > 1;
    };
    const auto barred = [&](int rank) {
      return refused_by_nccl(rank) || (gpu(rank).exclusive && users(rank) > 1 && job_.transport != "threads");
    };
    const char* const one_each = "Start one rank for each GPU, and check CUDA_VISIBLE_DEVICES.";

    report_each(severity::ok, "gpu", "", [&](int rank) {
      if (gpu(rank).name.empty()) return std::string();
      return bench::text(gpu(rank).name, ", sm_", gpu(rank).architecture, ", ",
                         mebibytes(gpu(rank).total_bytes),
                         gpu(rank).exclusive ? ", in exclusive mode." : ".");
    });
    report_each(job_.on_gpu ? severity::problem : severity::ok, "gpu",
                job_.on_gpu ? "Check nvidia-smi on those nodes, or use --device host." : "", [&](int rank) {
                  if (gpu(rank).trouble.empty()) return std::string();
                  return (job_.on_gpu ? "" : "none to use, and the host executor needs none; ") +
                         gpu(rank).trouble;
                });
    report_each(fatal, "gpu", "Use a Turing GPU or newer, or the host executor.", [&](int rank) {
      if (gpu(rank).name.empty() || gpu(rank).architecture >= oldest_architecture) return std::string();
      return bench::text("sm_", gpu(rank).architecture, " is too old; hmoe needs sm_", oldest_architecture,
                         ".");
    });
    report_each(fatal, "gpu", one_each, [&](int rank) {
      if (!barred(rank)) return "";
      return refused_by_nccl(rank) ? "the GPU is shared, which NCCL refuses."
                                   : "the GPU is shared, but in exclusive mode it takes one process.";
    });
    report_each(severity::warning, "gpu", one_each, [&](int rank) {
      return users(rank) > 1 && !barred(rank)
                 ? bench::text("the GPU is shared by ", users(rank), " ranks, which take turns.")
                 : "";
    });
    report_each(severity::warning, "gpu", "Find the other process with nvidia-smi, or choose another GPU.",
                [&](int rank) {
                  if (gpu(rank).used_bytes <= context_bytes * users(rank)) return std::string();
                  return "the GPU is busy: " + mebibytes(gpu(rank).used_bytes) + " are in use already.";
                });
    report_each(severity::warning, "gpu", "Choose GPUs that nvidia-smi topo -p2p r shows as OK.",
                [&](int rank) {
                  const bool cut_off = std::ranges::any_of(neighbours(rank), [&](int other) {
                    return std::ranges::count(gpu(rank).unreachable, gpu(other).bus_id) > 0;
                  });
                  return cut_off ? "no peer access to a neighbour's GPU, or no native atomics, so all ranks "
                                   "will use messages, not windows."
                                 : "";
                });
  }

  std::int64_t files_needed(algorithm scheme, int rank) const {
    if (job_.transport == "threads") return facts_[rank].open_files + spare_files;
    std::set<int> peers = peers_of(job_.nodes, scheme, rank);
    if (job_.transport == "nccl")
      return facts_[rank].open_files + spare_files + nccl_files_per_peer * std::ssize(peers);
    if (job_.transport == "ucx") return facts_[rank].open_files + spare_files + std::ssize(peers);
    // MPI needs a socket for each peer on another node. Gathering the facts has opened these.
    for (int step = 1; step < ranks(); step *= 2) {
      for (const int peer : {(rank + step) % ranks(), (rank + ranks() - step) % ranks()}) {
        if (job_.machines.node_of(peer) != job_.machines.node_of(rank)) peers.erase(peer);
      }
    }
    const auto remote = [&](int peer) { return job_.nodes.node_of(peer) != job_.nodes.node_of(rank); };
    return facts_[rank].open_files + spare_files + std::ranges::count_if(peers, remote);
  }

  void check_open_files() {
    std::vector<std::string> needs;
    std::vector<std::string> fitting;
    std::map<algorithm, std::vector<int>> short_ranks;
    std::int64_t most = 0;
    for (const algorithm scheme : {algorithm::flat, algorithm::leader, algorithm::rail}) {
      std::int64_t needed = 0;
      for (int rank = 0; rank < ranks(); ++rank) {
        const std::int64_t files = files_needed(scheme, rank);
        needed = std::max(needed, files);
        if (files > facts_[rank].open_file_limit) short_ranks[scheme].push_back(rank);
      }
      needs.push_back(bench::text(needed, " for ", name_of(scheme)));
      if (!short_ranks.contains(scheme)) fitting.emplace_back(name_of(scheme));
      most = std::max(most, needed);
    }
    finding found{severity::ok, "open files",
                  bench::text("the limit is ",
                              std::ranges::min(facts_, {}, &rank_facts::open_file_limit).open_file_limit,
                              "; over TCP a rank needs about ", bench::join_with_and(needs), ".")};
    if (!short_ranks.empty()) {
      const bool fatal = job_.scheme == algorithm::automatic || short_ranks.contains(job_.scheme);
      found.level = fatal ? severity::problem : severity::warning;
      found.what += " That is too few on " + name(short_ranks.begin()->second) + ".";
      found.remedy = bench::text("Raise ulimit -n well above ", most, " on every node",
                                 fitting.empty() ? "" : ", or set the algorithm to " + fitting.back(), ".");
    }
    found_.push_back(found);
  }

  /// What windows leave free in /dev/shm for MPI and NCCL, by the rule of docs/transports.md.
  std::int64_t reserved_shared_bytes(int rank) const {
    constexpr std::int64_t least_for_each_rank = std::int64_t{5} << 20;
    constexpr std::int64_t most_of_the_half = std::int64_t{256} << 20;
    return std::max(std::ssize(neighbours(rank)) * least_for_each_rank,
                    std::min(facts_[neighbours(rank).front()].total_shared_bytes / 2, most_of_the_half));
  }

  void check_shared_memory() {
    const auto wanted = [&](int rank) {
      return job_.window_bytes * std::ssize(neighbours(rank)) + reserved_shared_bytes(rank);
    };
    const auto spare = [&](int rank) { return facts_[neighbours(rank).front()].free_shared_bytes; };
    const std::size_t before = found_.size();
    report_each(
        severity::warning, "/dev/shm", "Enlarge it (docker run --shm-size), or lower max_inbox_rows.",
        [&](int rank) {
          if (job_.transport == "threads" || neighbours(rank).size() == 1 || spare(rank) >= wanted(rank))
            return std::string();
          return bench::text(
              mebibytes(spare(rank)), " free, less than ", mebibytes(job_.window_bytes),
              " for each rank plus the ", mebibytes(reserved_shared_bytes(rank)),
              " that windows leave for MPI and NCCL. Host inboxes that do not fit fall back to messages.");
        });
    if (found_.size() > before) return;
    const std::int64_t least = std::ranges::min(facts_, {}, &rank_facts::free_shared_bytes).free_shared_bytes;
    found_.push_back({severity::ok, "/dev/shm", "at least " + mebibytes(least) + " free on every node."});
  }

  const intent& job_;
  const std::vector<rank_facts>& facts_;
  findings found_;
};

}  // namespace hmoe::doctor
