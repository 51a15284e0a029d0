// A dispatcher's counters, under the names of `Counters` in ops/counters.py.
#pragma once

#include "options.hpp"

namespace hmoe_torch {

inline nb::dict as_dict(const hmoe::dispatch_counters& seen) {
  nb::dict all;
  all["choices"] = seen.choices;
  all["dropped"] = seen.dropped;
  all["rows_received"] = seen.rows_received;
  const auto by_peer = [&](const char* name, auto member) {
    nb::list values;
    for (const hmoe::peer_counters& peer : seen.peers) values.append(peer.*member);
    all[name] = values;
  };
  by_peer("messages_sent", &hmoe::peer_counters::messages_sent);
  by_peer("bytes_sent", &hmoe::peer_counters::bytes_sent);
  by_peer("messages_received", &hmoe::peer_counters::messages_received);
  by_peer("bytes_received", &hmoe::peer_counters::bytes_received);
  by_peer("wait_seconds", &hmoe::peer_counters::wait_seconds);
  return all;
}

}  // namespace hmoe_torch
