/// @file
/// How ranks exchange data: the options that communicators and dispatchers share.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>

#include <hmoe/core/topology.hpp>
#include <hmoe/detail/values/timeout.hpp>
#include <hmoe/exchange/link_costs.hpp>

namespace hmoe {

/// The path that data takes between N nodes of G ranks. docs/exchange.md draws them.
enum class algorithm : std::uint8_t {
  automatic,  ///< For an all-to-all, the cheapest by `link_costs`. Tokens take `rail` across nodes.
  flat,       ///< Every pair of ranks exchanges directly.
  leader,     ///< Only each node's first rank uses the network: N(N-1) messages.
  rail,       ///< Ranks of equal local index use the network: N G (N-1) messages.
};

/// "auto", "flat", "leader" or "rail", as the tools spell them.
constexpr const char* name_of(algorithm which) {
  if (which == algorithm::automatic) return "auto";
  if (which == algorithm::flat) return "flat";
  return which == algorithm::leader ? "leader" : "rail";
}

/// An algorithm, and why it was chosen.
struct algorithm_choice {
  hmoe::algorithm algorithm = hmoe::algorithm::flat;  ///< Never `automatic`.
  std::string
      reason{};  ///< A phrase for people to read, with each algorithm's estimate where they were compared.
};

/// How a communicator or a dispatcher exchanges data. All ranks must give the same values, except for the
/// timeout.
struct exchange_options {
  /// The path that data takes between nodes.
  hmoe::algorithm algorithm = hmoe::algorithm::automatic;
  /// The node of each rank. Left empty, it is discovered from the transport's node names.
  hmoe::topology topology{};
  /// The deadline of each wait for a peer: 30 s by default, and at most a week.
  std::chrono::duration<double> timeout = detail::default_timeout;
  /// Whether ranks of one node may use each other's memory. If any cannot, all use messages.
  bool windows = true;
  /// Messages between nodes are cut to this size. 0 takes the transport's choice: for MPI, just under TCP's
  /// eager limit, except for large blocks of a dense all-to-all on a fast link. Over RDMA, try a large value.
  std::int64_t network_message_bytes = 0;
  /// What `algorithm::automatic` assumes of the links. Left as it is, a dense all-to-all takes the
  /// transport's.
  link_costs costs{};
};

/// What has passed between this rank and one peer since construction.
struct peer_counters {
  std::int64_t messages_sent = 0;      ///< Each piece of a message that was cut counts as one.
  std::int64_t bytes_sent = 0;         ///< In messages; what goes through windows is not counted.
  std::int64_t messages_received = 0;  ///< Counted as `messages_sent` is.
  std::int64_t bytes_received = 0;     ///< Counted as `bytes_sent` is.
  /// Time spent waiting while this peer was not ready. A straggler stands out in its peers' counters.
  double wait_seconds = 0;
};

}  // namespace hmoe
