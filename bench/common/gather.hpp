// Two ways to give every rank what each rank holds.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "common/buffer.hpp"
#include "common/clock.hpp"
#include "common/rank_names.hpp"

namespace hmoe::bench {

/// Collective. Every rank's values, in rank order. Their numbers may differ.
template <class T>
std::vector<T> gather(communicator<host_executor>& ranks, const std::vector<T>& mine) {
  const std::int64_t length = std::ssize(mine);
  std::vector<std::int64_t> lengths(ranks.size());
  ranks.all_gather(vector_view{&length, 1}, vector_view{lengths.data(), ranks.size()});
  const std::int64_t longest = std::ranges::max(lengths);
  std::vector<T> padded = mine;
  padded.resize(longest);
  std::vector<T> blocks(longest * ranks.size());
  ranks.all_gather(vector_view{padded.data(), longest}, vector_view{blocks.data(), std::ssize(blocks)});
  std::vector<T> all;
  for (int peer = 0; peer < ranks.size(); ++peer)
    all.insert(all.end(), blocks.begin() + peer * longest, blocks.begin() + peer * longest + lengths[peer]);
  return all;
}

/// Every rank's `bytes` bytes, in rank order, by Bruck's scheme.
template <transport Transport>
std::string gather_in_log_steps(Transport& world, const exchange_options& options, const void* mine,
                                std::int64_t bytes) {
  const int rank = world.rank();
  const int size = world.size();
  const buffer<char> held(host_executor(), size * bytes);
  std::copy_n(static_cast<const char*>(mine), bytes, held.data());
  for (int count = 1; count < size && bytes > 0; count *= 2) {
    const std::int64_t moved = std::min(count, size - count) * bytes;
    const outgoing_message send{(rank + size - count) % size, held.data(), moved};
    const incoming_message receive{(rank + count) % size, held.data() + count * bytes, moved};
    world.start({.sends = {&send, 1}, .receives = {&receive, 1}});
    if (wait_until(options.timeout, [&] { return world.test(); }, untimed_pause)) continue;
    world.abandon();
    std::vector<int> peers{std::min(send.peer, receive.peer)};
    if (send.peer != receive.peer) peers.push_back(std::max(send.peer, receive.peer));
    throw error(errc::timeout, text(name_ranks({rank}, options.topology), " waited ", options.timeout.count(),
                                    " s for ", name_ranks(peers, options.topology),
                                    " at the start; they may only be waiting for others."));
  }
  std::string ordered(size * bytes, '\0');
  std::rotate_copy(held.data(), held.data() + (size - rank) * bytes, held.data() + size * bytes,
                   ordered.begin());
  return ordered;
}

/// Collective. Every rank's text. A communicator's gather may connect to every rank, which can pass the
/// open-file limit before hmoe-doctor has judged it; this connects only to ranks a power of two away.
template <transport Transport>
std::vector<std::string> gather_over_few_connections(Transport& world, std::string mine, time_span timeout,
                                                     const topology& nodes = {}) {
  const exchange_options options{.topology = nodes, .timeout = timeout, .windows = false};
  // Construction waits for all ranks over the same connections, and its error names those that are missing.
  make_communicator(host_executor(), world, options);
  const std::int64_t length = std::ssize(mine);
  std::vector<std::int64_t> lengths(world.size());
  gather_in_log_steps(world, options, &length, sizeof length)
      .copy(reinterpret_cast<char*>(lengths.data()), lengths.size() * sizeof length);
  const std::int64_t longest = std::ranges::max(lengths);
  mine.resize(longest);
  const std::string padded = gather_in_log_steps(world, options, mine.data(), longest);
  std::vector<std::string> all(world.size());
  for (int rank = 0; rank < world.size(); ++rank) all[rank] = padded.substr(rank * longest, lengths[rank]);
  return all;
}

}  // namespace hmoe::bench
