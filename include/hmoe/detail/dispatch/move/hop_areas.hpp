// Where one call's packets lie in one hop: in the workspace if they are messages, and otherwise in the
// windows.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include <hmoe/detail/dispatch/move/transfer.hpp>

namespace hmoe::detail {

/// A hop's packets are written before it and read after it. An address's target is always the peer.
enum class access : std::uint8_t { writing, reading };

template <class Backend>
class hop_areas {
 public:
  hop_areas(dispatch_parts<Backend>& parts, const plan_storage& plan, int index, const packet_form& form)
      : parts_(parts), plan_(plan), index_(index), form_(form) {}

  dispatch_parts<Backend>& parts() const { return parts_; }
  const plan_storage& plan() const { return plan_; }
  int index() const { return index_; }
  const packet_form& form() const { return form_; }
  const hop& peers() const { return plan_.layout.way->hops[index_]; }
  const hop_layout& layout() const { return plan_.layout.hops[index_]; }
  bool by_messages() const { return layout().kind == hop_kind::messages; }
  /// Whether these packets are those of the downstream peers.
  bool is_downstream(access use) const { return (use == access::writing) != form_.back; }
  const std::vector<hop_peer>& peers(access use) const {
    return is_downstream(use) ? peers().downstream : peers().upstream;
  }
  std::int32_t own(access use) const {
    return is_downstream(use) ? peers().own_downstream : peers().own_upstream;
  }

  /// Where each peer's rows start, and how many it has, as the host knows them.
  packet_starts host_counts(access use) const {
    const packet_counts& counts = is_downstream(use) ? plan_.host.sent : plan_.host.arrived;
    return form_.back ? counts.results(index_) : counts.items(index_);
  }

  /// Each packet's start is its row 0.
  row_places headers(access use) const {
    if (by_messages()) return in_messages(use);
    return in_windows(use, window_layout::headers, true, form_.prefix_bytes, 0);
  }
  row_places records(access use) const {
    if (by_messages()) return in_messages(use).past(form_.prefix_bytes);
    return in_windows(use, window_layout::records, true, spacing() * form_.record_bytes, form_.record_bytes);
  }
  row_places rows(access use) const {
    if (by_messages()) return in_messages(use).past(form_.prefix_bytes + form_.record_bytes);
    if (form_.back) return in_windows(use, window_layout::rows, !layout().results_stay, 0, form_.row_bytes);
    const bool pushed = layout().kind == hop_kind::push;
    return in_windows(use, window_layout::rows, pushed,
                      pushed ? spacing() * parts_.shape.window_row_bytes : 0, form_.row_bytes);
  }

  /// The steps of the barrier, which do nothing for messages.
  auto barrier_steps() const { return parts_.ranks.barrier_steps(parts_.ranks.extras(), 0, !by_messages()); }

 private:
  std::int64_t spacing() const { return layout().spaced ? layout().room_arrived.items : 0; }

  row_places in_messages(access use) const {
    const std::int64_t row_bytes = parts_.shape.staged_row_bytes;
    std::byte* start = parts_.memory.space().staging;
    for (int earlier = 0; earlier < index_; ++earlier) {
      const hop_layout& other = plan_.layout.hops[earlier];
      if (other.kind == hop_kind::messages) start += (other.sent.results + other.arrived.results) * row_bytes;
    }
    const auto gap = [&](const packet_rows& largest) {
      return layout().spaced ? plan_.layout.message_rows(parts_.shape, index_, largest) * row_bytes : 0;
    };
    const row_places upstream{.base = start + layout().sent.results * row_bytes,
                              .gap = peers().spreads ? 0 : gap(layout().room_arrived),
                              .stride = form_.stride()};
    if (!is_downstream(use)) return upstream;
    row_places downstream{.base = start, .gap = gap(layout().room_sent), .stride = form_.stride()};
    if (own(use) == no_peer) return downstream;
    // A rank's packet to itself lies only where it arrives.
    const access other = use == access::writing ? access::reading : access::writing;
    downstream.self = own(use);
    downstream.own_stride = form_.stride();
    downstream.own_rows = upstream.row(
        {own(other), layout().spaced ? 0 : host_counts(other)[own(other)] - host_counts(use)[own(use)]});
    return downstream;
  }

  /// `gap` lies between the writers' packets, if they are in the reader's window.
  row_places in_windows(access use, window_layout::area area, bool at_reader, std::int64_t gap,
                        std::int64_t stride) const {
    const bool here = (use == access::reading) == at_reader;
    const std::int32_t self = parts_.routes.roles.lane;
    return {.windows = {parts_.memory.window_starts(area), parts_.ranks.barriers_entered(),
                        parts_.routes.neighbours, use == access::writing ? 1 : 0, here ? self : -1},
            .gap = here ? gap : 0,
            .offset = here ? 0 : self * gap,
            .stride = stride};
  }

  dispatch_parts<Backend>& parts_;
  const plan_storage& plan_;
  int index_;
  packet_form form_;
};

template <class Header>
HMOE_HOST_DEVICE Header& header_of(const row_places& headers, std::int64_t peer) {
  return *reinterpret_cast<Header*>(headers.row({static_cast<std::int32_t>(peer), 0}));
}

}  // namespace hmoe::detail
