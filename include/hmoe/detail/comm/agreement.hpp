// How ranks learn about each other and agree, away from the hot path.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <map>
#include <optional>
#include <sstream>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include <hmoe/detail/comm/checked_transport.hpp>
#include <hmoe/detail/core/random_word.hpp>
#include <hmoe/detail/values/option_checks.hpp>

namespace hmoe::detail {

/// Every rank's `bytes` bytes, in rank order. Bruck's scheme: log2(ranks) peers, so few connections are
/// opened.
inline std::vector<std::byte> gather_bytes(checked_transport& peers, const void* mine, std::int64_t bytes) {
  const int size = peers.size();
  const memory_block all(peers.heap(), size * bytes, "a record from each rank");
  std::copy_n(static_cast<const std::byte*>(mine), bytes, all.data());
  message_list messages;
  for (int held = 1; held < size; held *= 2) {
    const std::int64_t moved = std::min(held, size - held) * bytes;
    messages.clear();
    messages.send((peers.rank() + size - held) % size, all.data(), moved);
    messages.receive((peers.rank() + held) % size, all.data() + held * bytes, moved);
    peers.exchange(messages);
  }
  std::vector<std::byte> ordered(all.bytes());
  std::rotate_copy(all.data(), all.data() + (size - peers.rank()) * bytes, all.data() + all.bytes(),
                   ordered.begin());
  return ordered;
}

template <class T>
std::vector<T> gather(checked_transport& peers, const T& mine) {
  static_assert(std::is_trivially_copyable_v<T>);
  const std::vector<std::byte> bytes = gather_bytes(peers, &mine, sizeof mine);
  std::vector<T> all(peers.size());
  std::ranges::copy(bytes, reinterpret_cast<std::byte*>(all.data()));
  return all;
}

/// Every rank's text, of any length.
inline std::vector<std::string> gather_text(checked_transport& peers, std::string mine) {
  const std::vector<std::int64_t> lengths = gather(peers, std::int64_t{std::ssize(mine)});
  const std::int64_t longest = std::ranges::max(lengths);
  std::vector<std::string> all(peers.size());
  if (longest == 0) return all;
  mine.resize(longest);
  const std::vector<std::byte> bytes = gather_bytes(peers, mine.data(), longest);
  for (int rank = 0; rank < peers.size(); ++rank) {
    all[rank].assign(reinterpret_cast<const char*>(bytes.data()) + rank * longest, lengths[rank]);
  }
  return all;
}

/// Gives all ranks the lowest rank's error, if any rank has one.
inline std::optional<error> first_error(checked_transport& peers, const std::optional<error>& mine) {
  if (peers.size() == 1) return mine;
  const std::vector<std::string> all =
      gather_text(peers, mine ? static_cast<char>(mine->code()) + cause_of(*mine) : std::string());
  const auto first = std::ranges::find_if(all, [](const std::string& said) { return !said.empty(); });
  if (first == all.end()) return std::nullopt;
  std::vector<int> alike;
  for (int rank = 0; rank < peers.size(); ++rank) {
    if (all[rank] == *first) alike.push_back(rank);
  }
  const std::string where =
      std::ssize(alike) == peers.size() ? "" : "on " + name_ranks(alike, peers.nodes()) + ", ";
  return error(static_cast<errc>(first->front()), where + first->substr(1), mine ? mine->native_code() : 0);
}

template <class Attempt>
std::optional<error> try_together(checked_transport& peers, const Attempt& attempt) {
  std::optional<error> mine;
  try {
    attempt();
  } catch (const std::exception& failure) {
    if (peers.poisoned()) throw;
    mine = as_error(failure);
  }
  return first_error(peers, mine);
}

template <class Attempt>
void succeed_together(checked_transport& peers, const Attempt& attempt) {
  if (const auto failure = try_together(peers, attempt)) throw error(*failure);
}

/// Names and values that must be the same on every rank.
using option_list = std::vector<std::pair<const char*, std::string>>;

/// Throws the same error on every rank unless all gave the same values. When they did, only a hash travels.
inline void agree(checked_transport& peers, const option_list& mine) {
  std::string joined;
  for (const auto& [name, value] : mine) joined += text(name, '\n', value, '\n');
  std::uint64_t hash = 0;
  for (const char letter : joined) hash = mix(hash, static_cast<unsigned char>(letter));
  const std::vector<std::uint64_t> hashes = gather(peers, hash);
  if (std::ranges::count(hashes, hash) == peers.size()) return;

  std::vector<std::istringstream> lists;
  for (const std::string& list : gather_text(peers, joined)) lists.emplace_back(list);
  for (std::string name; lists[0];) {
    std::map<int, std::string> values;
    for (int rank = peers.size() - 1; rank >= 0; --rank) {
      std::getline(lists[rank], name);
      std::getline(lists[rank], values[rank]);
    }
    if (std::ranges::any_of(values, [&](const auto& entry) { return entry.second != values[0]; })) {
      fail(errc::disagreement, "ranks disagree on ", name.c_str(), ": ", name_differences(values).c_str(),
           ".");
    }
  }
  fail(errc::disagreement, "ranks disagree on their options; are they built from one version of hmoe?");
}

inline std::string describe(const topology& nodes) {
  if (nodes.ranks() == 0) return "discovered nodes";
  std::uint64_t hash = 0;
  for (int rank = 0; rank < nodes.ranks(); ++rank) hash = mix(hash, nodes.node_of(rank));
  return text(nodes.ranks(), " ranks in ", nodes.nodes(), " nodes (fingerprint ",
              static_cast<std::uint32_t>(hash), ")");
}

/// The first thing that every collective object does: compares options, and finds the nodes.
inline void agree_on_options(checked_transport& peers, const exchange_options& options, option_list mine) {
  const std::int64_t message_bytes = options.network_message_bytes != 0
                                         ? options.network_message_bytes
                                         : peers.features().network_message_bytes;
  const link_costs& costs = options.costs;
  mine.insert(mine.end(), {{"algorithm", name_of(options.algorithm)},
                           {"topology", describe(options.topology)},
                           {"windows", options.windows ? "on" : "off"},
                           {"network_message_bytes", text(message_bytes)},
                           {"costs", text(std::hexfloat, costs.network_message_seconds, '/',
                                          costs.network_bytes_per_second, '/', costs.local_message_seconds,
                                          '/', costs.local_bytes_per_second, '/', costs.stage_seconds, '/',
                                          costs.parallel_speedup)}});
  if (options.topology.ranks() == peers.size())
    peers.adopt(options.topology, 0, 0);  // so that errors can name nodes
  agree(peers, mine);
  check_options(options, peers.size());
  topology nodes = options.topology.ranks() != 0
                       ? options.topology
                       : topology::from_names(gather_text(peers, peers.transport().node_name()));
  peers.adopt(std::move(nodes), gather(peers, random_word()).front(), message_bytes);
}

}  // namespace hmoe::detail
