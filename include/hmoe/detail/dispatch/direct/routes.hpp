// Where a rank's packets and returning rows lie, and which messages move them.
//
// Ranks that read the same packet are a group: a node that shares windows, a node that `rail` reaches through
// a relay, or else one rank. Every rank ends up able to read one packet of each source, so all see every
// header. The first hop takes packets from their source. The second, from a relay to its neighbours, is
// needed only without windows. Rows come back along the same hops.
//
// Why a slow rank never sees a window overwritten, although no barrier guards it: a window has two halves,
// and barrier n publishes half n % 2. A rank writes that half, its own or a neighbour's, only after it has
// left barrier n - 1, and reads it only until it enters barrier n + 1. The half is next written for barrier n
// + 2, by a rank that has left barrier n + 1, which every reader must have entered by then. This holds
// whatever calls come in between, as they all count the same barriers. A rank that has given up a barrier
// writes no more.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include <hmoe/detail/dispatch/direct/packets.hpp>

namespace hmoe::detail {

struct region_place {
  static constexpr int no_window = -1;

  int window = no_window;   // the local index of its owner
  std::int64_t offset = 0;  // in a half of that window, or in private memory
};

/// Consecutive regions.
struct region_range {
  std::int32_t first = 0;
  std::int32_t count = 0;
};

struct packet_message {
  int peer;
  int packet;  // a group of this rank's, or the number of ranks plus a source
  region_place place;
};

struct packet_hop {
  std::vector<packet_message> sends;
  std::vector<packet_message> receives;
  region_range sent;  // the same, as regions
  region_range received;

  bool empty() const { return sends.empty() && receives.empty(); }
};

enum direct_hop : std::uint8_t { with_source, with_relay };

struct source_route {
  /// Who holds the source's packet in this node, and so takes the rows that return for it.
  enum class holder : std::uint8_t { self_as_source, self, neighbour };

  holder held_by = holder::self_as_source;
  std::int32_t packet = 0;
  std::int32_t results = 0;             // the region for this rank's results
  std::int32_t neighbours_results = 0;  // the first of a region for each neighbour, if this rank sums them
};

struct destination_route {
  std::int32_t group = 0;
  std::int32_t results = 0;  // the region in which its results, or its group's, come to this rank
  std::int32_t local_index = 0;
  bool is_neighbour = false;
};

struct direct_routes {
  std::int64_t room = 0;            // the most tokens of one source
  std::int64_t back_row_bytes = 0;  // of the longest row that returns at once
  bool windows = false;             // whether this rank shares its half with neighbours
  bool relays_send = false;         // whether any rank has a second hop
  bool sums_for_neighbours = false;
  bool sums_for_messages = false;
  std::int64_t private_bytes = 0;
  std::int64_t half_bytes = 0;

  std::vector<region_place> regions;
  std::vector<source_route> sources;
  std::vector<destination_route> destinations;
  region_range groups;  // this rank's packets
  std::array<packet_hop, 2> outward;
  std::array<packet_hop, 2> back;
  region_range verdicts_told;  // in the node, before its barrier or second hop
  region_range verdicts_heard;
  // A GPU's messages have fixed addresses, so it receives apart what it then copies to its window.
  region_range landed;
  region_range published;
  std::int32_t node_sums = 0;  // of a shared dispatch
};

}  // namespace hmoe::detail
