// The program that simulate.py runs on a modelled cluster. Its arguments are pairs of a kind of work and a
// size, and it prints a name and a figure on each line.
#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <map>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include <hmoe/hmoe.hpp>
#include <hmoe/transport/mpi.hpp>

#include "simulated/rivals.hpp"

namespace hmoe::bench {
namespace {

void expect(bool right, const std::string& what) {
  if (!right) throw std::runtime_error(what + " is wrong on rank " + std::to_string(world_rank()) + ".");
}

struct step_kind {
  dispatch_path path = dispatch_path::planned;
  bool replicas = false;
  bool fixed = false;
  bool own_bound = false;
};

/// Each rank also holds an expert of the rank half the job away.
placement with_a_replica_on_each_rank(int experts, int ranks) {
  const placement even = placement::even(experts, ranks);
  std::vector<std::vector<std::int32_t>> table;
  for (int rank = 0; rank < ranks; ++rank) {
    table.emplace_back(even.experts_of(rank).begin(), even.experts_of(rank).end());
    table.back().push_back(even.experts_of((rank + ranks / 2) % ranks).front());
  }
  return {experts, table};
}

double time_step(mpi_transport& world, step_kind kind, std::int64_t tokens) {
  constexpr std::int64_t decoding_bound = 16;
  simulated_batch batch(world.size(), tokens, kind.path == dispatch_path::shared ? 0 : world.rank());
  auto moe = make_dispatcher<bfloat16>(host_executor(), world,
                                       {.experts = batch.experts,
                                        .top_k = simulated_batch::top_k,
                                        .hidden = simulated_batch::hidden,
                                        .max_tokens = std::max(tokens, decoding_bound),
                                        .sizing = kind.fixed ? sizing::fixed : sizing::exact,
                                        .spare_slots = kind.replicas ? 1 : 0});
  if (kind.replicas) moe.set_placement(with_a_replica_on_each_rank(batch.experts, world.size()));
  auto chosen = batch.choices();
  if (kind.own_bound) chosen.max_tokens = tokens;
  const auto dispatch = [&] {
    if (kind.path == dispatch_path::shared) return moe.dispatch_shared(chosen, batch.input());
    if (kind.path == dispatch_path::direct) return moe.dispatch(chosen, batch.input());
    return moe.dispatch(moe.plan(chosen), batch.input());
  };
  const double time = microseconds_of([&] {
    const inbox<bfloat16> arrived = dispatch();
    moe.combine(arrived.plan(), arrived.rows(), batch.output());
  });
  expect(batch.came_back(), "a step's output");
  return time;
}

double time_all_to_all(mpi_transport& world, algorithm scheme, bool calibrated, std::int64_t block_bytes) {
  std::vector<std::uint8_t> send(block_bytes * world.size()), receive(send.size());
  const auto mark = [](int from, int to) { return static_cast<std::uint8_t>(3 * from + to); };
  for (int peer = 0; peer < world.size(); ++peer)
    std::fill_n(&send[peer * block_bytes], block_bytes, mark(world.rank(), peer));
  auto comm = make_communicator(host_executor(), world, {.algorithm = scheme});
  if (calibrated) comm.calibrate();
  const double time = microseconds_of([&] {
    comm.all_to_all(vector_view{send.data(), std::ssize(send)},
                    vector_view{receive.data(), std::ssize(receive)});
  });
  for (int peer = 0; peer < world.size(); ++peer)
    expect(std::count(&receive[peer * block_bytes], &receive[peer * block_bytes] + block_bytes,
                      mark(peer, world.rank())) == block_bytes,
           "an all-to-all");
  return time;
}

/// Rank 0's expert goes to every rank, and the gradients come back.
void measure_replicas(mpi_transport& world, const std::string& name, std::int64_t floats) {
  std::vector<std::vector<std::int32_t>> first_only(world.size());
  first_only[0] = {0};
  const placement owned(1, first_only), everywhere(1, std::vector(world.size(), first_only[0]));
  auto moe = make_dispatcher<float>(host_executor(), world,
                                    {.experts = 1, .top_k = 1, .hidden = 1, .max_tokens = 1});
  std::vector<float> weights(floats, 1), copy(floats), sum(floats);
  const std::int64_t own = world.rank() == 0 ? 1 : 0;
  // The most experts' worth that a rank exchanges with other nodes in one call.
  const auto measure = [&](const std::string& call, std::int64_t peer_counters::* bytes,
                           const std::function<void()>& work) {
    const auto total = [&] {
      const std::vector<peer_counters> peers = moe.counters().peers;
      double all = 0;
      for (int peer = 0; peer < world.size(); ++peer)
        all += moe.topology().node_of(peer) == moe.topology().node_of(world.rank())
                   ? 0
                   : static_cast<double>(peers[peer].*bytes);
      return all;
    };
    report(name + ":" + call, microseconds_of(work));
    const double before = total();
    work();
    report(name + ":" + call + ":copies",
           over_ranks((total() - before) / static_cast<double>(floats * sizeof(float)), MPI_MAX));
  };
  measure("move", &peer_counters::bytes_sent, [&] {
    moe.move_experts(owned, matrix_view{weights.data(), own, floats}, everywhere,
                     matrix_view{copy.data(), 1, floats});
  });
  measure("sum", &peer_counters::bytes_received, [&] {
    moe.sum_replicas(everywhere, matrix_view{copy.data(), 1, floats}, owned,
                     matrix_view{sum.data(), own, floats});
  });
  expect(std::ranges::count(sum, static_cast<float>(own * world.size())) == floats,
         "the sum of the replicas");
}

class notice_counter : public mpi_transport {
 public:
  using mpi_transport::mpi_transport;
  bool notify(std::string_view notice) {
    sent += size() - 1;
    return mpi_transport::notify(notice);
  }
  bool notify_one(int peer, std::string_view notice) {
    ++sent;
    return mpi_transport::notify_one(peer, notice);
  }

  double sent = 0;
};

/// All ranks but `lost` make a call, and must name it. It ends the program: what a failed transport leaves
/// behind belongs to its process, which all ranks here share.
[[noreturn]] void count_notices(const std::string& name, int lost) {
  constexpr std::chrono::milliseconds timeout{2};
  notice_counter world(MPI_COMM_WORLD);
  work_signal signal(world, {.timeout = timeout});
  MPI_Barrier(MPI_COMM_WORLD);
  tests_poll = true;
  set_eager_sends(true);
  std::vector<int> suspects{lost};
  try {
    if (world.rank() != lost) signal.wait(1);
  } catch (const error& failure) {
    suspects = failure.suspects();
  }
  expect(suspects == std::vector{lost}, "the list of suspects");
  report(name, over_ranks(world.sent, MPI_SUM));
  MPI_Barrier(MPI_COMM_WORLD);
  std::fflush(stdout);
  std::_Exit(EXIT_SUCCESS);
}

void measure(mpi_transport& world, const std::string& work, std::int64_t size) {
  const std::map<std::string, step_kind> steps{
      {"planned", {}},
      {"planned-replicas", {.replicas = true}},
      {"direct", {.path = dispatch_path::direct}},
      {"direct-fixed", {.path = dispatch_path::direct, .fixed = true}},
      {"direct-bounded", {.path = dispatch_path::direct, .fixed = true, .own_bound = true}},
      {"shared", {.path = dispatch_path::shared}}};
  const std::map<std::string, algorithm> schemes{{"flat", algorithm::flat},
                                                 {"rail", algorithm::rail},
                                                 {"leader", algorithm::leader},
                                                 {"auto", algorithm::automatic},
                                                 {"calibrated", algorithm::automatic}};
  const std::string name = work + ":" + std::to_string(size);
  if (steps.contains(work)) return report(name, time_step(world, steps.at(work), size));
  if (schemes.contains(work))
    return report(name, time_all_to_all(world, schemes.at(work), work == "calibrated", size));
  if (work == "replicas") return measure_replicas(world, name, size);
  if (work == "notices") count_notices(name, static_cast<int>(size));
  const simulated_batch batch(world.size(), size, world.rank());
  if (work == "counts-then-rows") return report(name, time_counts_then_rows(batch, world.size()));
  if (work != "allreduce" && work != "rail-allreduce")
    throw std::runtime_error("there is no work called " + work + ".");
  report(name, time_two_level_allreduce(batch, make_communicator(host_executor(), world).topology(),
                                        work != "allreduce"));
}

}  // namespace
}  // namespace hmoe::bench

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  try {
    hmoe::mpi_transport world(MPI_COMM_WORLD);
    const std::span arguments(argv, argc);
    for (std::size_t i = 1; i + 1 < arguments.size(); i += 2)
      hmoe::bench::measure(world, arguments[i], std::stoll(arguments[i + 1]));
  } catch (const std::exception& failure) {
    std::fprintf(stderr, "%s\n", failure.what());
    std::abort();
  }
  MPI_Finalize();
}
