// The sender's half of a direct plan: it sorts its choices into packets, and needs nothing from its peers.
#pragma once

#include <cstddef>
#include <cstdint>

#include <hmoe/detail/dispatch/direct/routes.hpp>

namespace hmoe::detail {

/// This rank's choices, once they have owners.
struct routed_choices {
  const packet_record* records;
  const destination_route* destinations;
  std::uint32_t k;
  int self;

  HMOE_HOST_DEVICE std::int64_t first_of_token(std::int64_t i) const {
    return i - static_cast<std::uint32_t>(i) % k;
  }
  /// -1 for a choice with no owner, as below.
  HMOE_HOST_DEVICE std::int32_t group(std::int64_t i) const {
    return records[i].has_owner() ? destinations[records[i].owner].group : -1;
  }
  HMOE_HOST_DEVICE std::int32_t results(std::int64_t i) const {
    return records[i].has_owner() ? destinations[records[i].owner].results : -1;
  }
  HMOE_HOST_DEVICE std::int64_t first_in_group(std::int64_t i) const {
    std::int64_t first = first_of_token(i);
    while (group(first) != group(i)) ++first;
    return first;
  }
  /// Whether no earlier choice of the token comes back in the same sum.
  HMOE_HOST_DEVICE bool starts_sum(std::int64_t i) const {
    std::int64_t first = first_of_token(i);
    while (results(first) != results(i)) ++first;
    return first == i;
  }
};

/// As a ranking key: the packet that a choice adds its token to.
struct packet_key {
  routed_choices all;

  HMOE_HOST_DEVICE std::int32_t operator()(std::int64_t i) const {
    return all.first_in_group(i) == i ? all.group(i) : -1;
  }
};

/// As a ranking key, with `by_choice`: the packet among whose results a choice comes back.
struct back_row_key {
  routed_choices all;

  HMOE_HOST_DEVICE std::int32_t operator()(std::int64_t i) const {
    return all.records[i].owner == all.self ? -1 : all.group(i);
  }
};

/// This rank's packets. If there is only one, it holds every token, so its rows need not wait for a ranking.
struct outgoing_packets {
  region_table regions;
  region_range groups;
  packet_layout layout;
  bool by_choice;
  const std::int32_t* halted;

  HMOE_HOST_DEVICE bool holds_all() const { return groups.count == 1; }
  HMOE_HOST_DEVICE std::byte* start(std::int64_t group) const {
    return regions.start(groups.first + static_cast<std::int32_t>(group));
  }
};

/// By choice. The addresses of those that this rank owns come with the other arrivals.
struct write_records {
  routed_choices all;
  outgoing_packets packets;
  const std::int32_t* item_numbers;
  const std::int32_t* back_rows;
  address* to_packets;
  address* final_terms;

  HMOE_HOST_DEVICE void operator()(std::int64_t i) const {
    if (is_set(packets.halted)) return;
    const packet_record mine = all.records[i];
    const std::int64_t first = all.first_of_token(i);
    const std::int32_t group = packets.holds_all() ? 0 : all.group(i);
    to_packets[i] = {};
    final_terms[i] = {mine.has_owner() ? +address::nowhere : mine.owner};
    if (group < 0) return;
    const std::int64_t lead = packets.holds_all() ? first : all.first_in_group(i);
    const std::int32_t item = packets.holds_all()
                                  ? static_cast<std::int32_t>(static_cast<std::uint32_t>(i) / all.k)
                                  : item_numbers[lead];
    packet_record* const records = packets.layout.records(packets.start(group), item);
    records[i - first] = {};
    if (mine.has_owner()) {
      const bool own = mine.owner == all.self;
      const std::int32_t row = own ? static_cast<std::int32_t>(i) : packets.by_choice ? back_rows[i] : item;
      records[i - first] = {mine.owner, mine.slot, mine.weight, row};
      if (!own && (packets.by_choice || all.starts_sum(i)))
        final_terms[i] = region_address(all.results(i), row, packets.by_choice ? mine.weight : 1);
    }
    if (lead != i) return;
    to_packets[i] = region_address(packets.groups.first + group, item);
    for (std::uint32_t j = 0; j < all.k && !packets.holds_all(); ++j) {
      if (all.group(first + j) != group) records[j] = {};
    }
  }
};

/// By group.
struct write_headers {
  outgoing_packets packets;
  packet_header common;
  std::int32_t packed_tokens;
  const plan_notes* notes;
  std::int32_t* items;
  std::int32_t* back_rows;

  HMOE_HOST_DEVICE void operator()(std::int64_t group) const {
    if (packets.holds_all()) items[group] = packed_tokens;
    if (!packets.by_choice) back_rows[group] = items[group];
    if (is_set(packets.halted)) return;
    packet_header header = common;
    header.items = items[group];
    header.back_rows = back_rows[group];
    header.message.bytes = packets.layout.bytes(header.items);
    if (notes->first_bad_choice != unset) header.refused = 1;
    *reinterpret_cast<packet_header*>(packets.start(group)) = header;
  }
};

}  // namespace hmoe::detail
