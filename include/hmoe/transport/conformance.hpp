/// @file
/// Tests a transport against the rules that hmoe relies on. It needs no test framework.
#pragma once

#include <chrono>
#include <cstdint>
#include <vector>

#include <hmoe/detail/transport/batch_rules.hpp>
#include <hmoe/detail/transport/library_rules.hpp>
#include <hmoe/hmoe.hpp>

namespace hmoe {

/// Options of `check_conformance`. All ranks must give the same values.
struct conformance_options {
  /// The deadline of each wait; 30 s by default.
  std::chrono::duration<double> timeout = detail::default_timeout;
  /// The longest message. The default is past the buffers in which sockets and MPI hide a send that blocks.
  std::int64_t large_message_bytes = std::int64_t{8} << 20;
};

/// Collective and blocking; use three ranks or more. Throws `errc::backend`, naming the first rule that
/// `world` breaks. With a GPU's executor it covers device memory too. The last rules end in `abandon`, if the
/// transport has it or `matches_tags`, so do not use `world` afterwards.
template <executor Executor, transport Transport>
void check_conformance(const Executor& exec, Transport& world, const conformance_options& options = {}) {
  detail::check_timeout(options.timeout);
  detail::require_in_range("large_message_bytes", options.large_message_bytes, 1, limits::bytes);
  detail::erased_transport<Transport> erased(world);
  detail::batch_rules batches(erased, options.timeout);
  batches.check_traffic(options.large_message_bytes);

  detail::library_rules<Executor> library(exec, erased);
  const int ranks = erased.size();
  const auto check_with = [&](const exchange_options& exchange) {
    const dispatcher_options layer{
        .experts = ranks, .top_k = 1, .hidden = library.width, .max_tokens = ranks, .exchange = exchange};
    library.check_all_to_all([&] { return make_communicator(exec, world, exchange); });
    library.check_dispatch([&] { return make_dispatcher<float>(exec, world, layer); });
  };
  // With a node for each rank, every row is a message.
  check_with({.topology = topology::from_sizes(std::vector(ranks, 1)),
              .timeout = options.timeout,
              .network_message_bytes = library.piece_bytes});
  check_with({.timeout = options.timeout});

  constexpr bool can_abandon = requires { transport_traits<Transport>::abandon(world); };
  if (can_abandon || erased.features().matches_tags) batches.check_failure();
}

/// As above, on a `host_executor`, and so in host memory alone.
template <transport Transport>
void check_conformance(Transport& world, const conformance_options& options = {}) {
  check_conformance(host_executor(), world, options);
}

}  // namespace hmoe
