// The checked exchange: pair by pair, and then the library's own all-to-all.
#pragma once

#include "common/job.hpp"
#include "doctor/pair_probe.hpp"

namespace hmoe::doctor {

/// Collective. One all-to-all with each algorithm that the job may use.
template <class Executor>
void check_all_to_all(const Executor& exec, bench::transport_pointer transport, exchange_options options,
                      findings& found) {
  constexpr std::int64_t block = 257;
  const algorithm asked = options.algorithm;
  const int ranks = options.topology.ranks();
  for (const algorithm scheme : {algorithm::flat, algorithm::leader, algorithm::rail}) {
    if (scheme != asked && asked != algorithm::automatic) continue;
    options.algorithm = scheme;
    auto comm = std::visit([&](auto* world) { return make_communicator(exec, *world, options); }, transport);
    std::vector<std::uint64_t> outgoing(ranks * block);
    std::vector<std::uint64_t> expected(ranks * block);
    for (std::int64_t i = 0; i < ranks * block; ++i) {
      outgoing[i] = bench::mix(comm.rank(), i);
      expected[i] = bench::mix(i / block, comm.rank() * block + i % block);
    }
    const bench::buffer<std::uint64_t> from(exec, outgoing);
    const bench::buffer<std::uint64_t> to(exec, ranks * block);
    comm.all_to_all(from.view(), to.view());
    comm.synchronize();

    const bench::buffer<std::uint64_t> wrong(
        exec, std::vector<std::uint64_t>{bench::download(exec, to.view()) != expected});
    comm.all_gather(wrong.view(), to.view().slice(0, ranks));
    comm.synchronize();
    const std::vector<std::uint64_t> flags = bench::download(exec, to.view().slice(0, ranks));
    const auto groups = group_ranks(ranks, [&](int rank) { return flags[rank] != 0 ? "wrong" : ""; });
    if (groups.empty()) {
      found.push_back({severity::ok, "all-to-all", bench::text(name_of(scheme), " delivered every byte.")});
    } else {
      found.push_back({severity::problem, "all-to-all",
                       bench::text(name_of(scheme), " delivered wrong bytes to ",
                                   bench::name_ranks(groups.at("wrong"), options.topology), "."),
                       "If the pairs passed, try --no-windows, and report the fault."});
    }
    const bool last = scheme == asked || scheme == algorithm::rail;
    if (last && options.windows && options.topology.nodes() < ranks && !comm.why_no_windows().empty()) {
      found.push_back({severity::warning, "windows",
                       "ranks of a node will use messages: " + comm.why_no_windows(),
                       "Remove that cause for more speed; the results are the same."});
    }
  }
}

/// Collective. What was found before an error stays in `found`.
template <class Executor>
void check_exchange(const Executor& exec, bench::transport_pointer transport, const exchange_options& options,
                    findings& found) {
  found = std::visit([&](auto* world) { return probe_pairs(exec, *world, options); }, transport);
  check_all_to_all(exec, transport, options, found);
}

void check_exchange_on_gpu(bench::transport_pointer transport, const exchange_options& options,
                           findings& found);

}  // namespace hmoe::doctor
