/// @file
/// All-to-all exchanges of an executor's memory, flat or hierarchical.
#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include <hmoe/core/executor.hpp>
#include <hmoe/detail/all_to_all/calibration.hpp>
#include <hmoe/detail/all_to_all/dense.hpp>
#include <hmoe/detail/all_to_all/ragged.hpp>
#include <hmoe/detail/comm/failed_outputs.hpp>
#include <hmoe/detail/core/check.hpp>
#include <hmoe/detail/core/host_pointer.hpp>

namespace hmoe {
namespace detail {

template <class In, class T>
concept sendable_as = std::same_as<std::remove_const_t<In>, T> && std::is_trivially_copyable_v<T>;

template <class T>
auto as_bytes(vector_view<T> view) {
  using byte = std::conditional_t<std::is_const_v<T>, const std::byte, std::byte>;
  return vector_view<byte>{reinterpret_cast<byte*>(view.data), view.size * std::int64_t{sizeof(T)}};
}

}  // namespace detail

/// Collective operations among the ranks of a transport. All ranks make the same calls in the same order,
/// from one thread at a time. A call first waits for split calls on the same transport. Views are in the
/// executor's memory, and calls are ordered on its stream. Memory for relaying grows with use, and is reused.
///
/// After a timeout or a backend failure the object is poisoned, and the views of the failed call must stay
/// alive until the process ends: a late message may still land in them. A call that fails on a GPU fills its
/// output with all-ones bytes, which are NaN. Every call on a moved-from object throws `invalid_argument`.
template <hmoe::executor Executor>
class communicator {
  using backend_type = typename Executor::backend_type;

 public:
  /// Collective and blocking. The transport must outlive every call on the communicator.
  template <hmoe::transport Transport>
  communicator(const Executor& exec, Transport& world, const exchange_options& options = {})
      : state_(std::make_unique<state>(exec, detail::erase(world), options)) {}

  const Executor& executor() const { return live().exec; }
  int rank() const { return ranks().rank(); }
  int size() const { return ranks().size(); }
  const hmoe::topology& topology() const { return ranks().nodes(); }

  /// Sends the r-th of `size()` equal blocks to rank r, which puts it at this rank's place in `receive`.
  template <class In, class T>
    requires detail::sendable_as<In, T>
  void all_to_all(vector_view<In> send, vector_view<T> receive) {
    check_pair(send, receive, send.size);
    detail::require(send.size % size() == 0, "send has ", send.size, " elements, which is not ", size(),
                    " equal blocks.");
    const std::int64_t bytes = detail::as_bytes(send).size / size();
    ranks().check_capture(backend(), "all_to_all", state_->dense.sends_messages(bytes));
    collective({.what = detail::operation::all_to_all, .bytes = bytes, .form = sizeof(T)},
               detail::as_bytes(receive), [&] {
                 state_->dense.all_to_all(backend(), detail::as_bytes(send).data,
                                          detail::as_bytes(receive).data, bytes);
               });
  }

  /// Sends `send_counts[r]` consecutive elements to rank r. Arrivals fill the start of `receive` in rank
  /// order, and their counts are written to `receive_counts`. Both counts are on the host, so the call cannot
  /// be captured. Bad arguments on one rank fail all; too small a `receive` fails only its own. Neither
  /// poisons the object.
  template <class In, class T>
    requires detail::sendable_as<In, T>
  void all_to_all_v(vector_view<In> send, std::span<const std::int64_t> send_counts, vector_view<T> receive,
                    std::span<std::int64_t> receive_counts) {
    detail::require(!backend().capturing(),
                    "all_to_all_v cannot be captured in a graph: its sizes go through the host.");
    std::optional<error> refusal;
    try {
      check_pair(send, receive, receive.size);
      check_counts(send.size, send_counts, receive_counts);
    } catch (const error& failure) {
      refusal = failure;
    }
    collective({.what = detail::operation::all_to_all_v, .form = sizeof(T)},
               refusal ? vector_view<std::byte>{} : detail::as_bytes(receive), [&] {
                 exchange_ragged(detail::as_bytes(vector_view<const T>(send)), send_counts,
                                 detail::as_bytes(receive), receive_counts, sizeof(T), refusal);
               });
    if (refusal) throw error(*refusal);
  }

  /// Gives every rank all ranks' `mine`, which are of equal size, in rank order.
  template <class In, class T>
    requires detail::sendable_as<In, T>
  void all_gather(vector_view<In> mine, vector_view<T> all) {
    detail::require_in_range("the size of mine", mine.size, 0, limits::bytes / size());
    check_pair(mine, all, mine.size * size());
    const std::int64_t bytes = detail::as_bytes(mine).size;
    ranks().check_capture(backend(), "all_gather", state_->dense.sends_messages(bytes));
    collective({.what = detail::operation::all_gather, .bytes = bytes, .form = sizeof(T)},
               detail::as_bytes(all), [&] {
                 state_->dense.all_gather(backend(), detail::as_bytes(mine).data, detail::as_bytes(all).data,
                                          bytes);
               });
  }

  /// Blocks until this rank's stream is idle and every rank has made this call.
  void barrier() {
    collective({.what = detail::operation::barrier}, {}, [&] {
      detail::scratch_frame frame(ranks().scratch());
      std::byte* const tokens = frame.take<std::byte>(2 * std::int64_t{size()}).data;
      backend().zero(tokens, size());
      state_->dense.all_to_all(backend(), tokens, tokens + size(), 1);
      ranks().wait_for_stream(backend());
    });
  }

  /// Local. Blocks, with the deadline, until the stream is idle; throws if an earlier call failed on the GPU.
  void synchronize() {
    ranks().peers().join();
    ranks().check_usable();
    ranks().wait_for_stream(backend());
  }

  /// Measures the links, uses the result from now on, and returns it, the same on every rank. Blocking.
  link_costs calibrate() {
    collective({.what = detail::operation::calibrate}, {}, [&] {
      state_->dense.set_costs(detail::calibration<backend_type>(ranks()).measure(state_->dense.costs()));
    });
    return state_->dense.costs();
  }

  /// Local. Why ranks of a node use messages rather than each other's memory; empty if they do not.
  const std::string& why_no_windows() const { return ranks().why_no_windows(); }

  /// Local. One entry per rank.
  std::vector<peer_counters> counters() const { return ranks().counters(); }

 private:
  struct state {
    state(const Executor& where, std::unique_ptr<detail::any_transport> world,
          const exchange_options& options)
        : exec(where),
          ranks(share_backend(where), std::move(world), options, {{"what to construct", "a communicator"}}),
          dense(ranks, options, 0),
          ragged(ranks, dense) {}
    ~state() { ranks.io().drain(); }

    Executor exec;
    detail::rank_context<backend_type> ranks;
    detail::dense_exchange<backend_type> dense;
    detail::ragged_exchange<backend_type> ragged;
  };

  state& live() const {
    detail::require(state_ != nullptr, "this communicator was moved from.");
    return *state_;
  }
  detail::rank_context<backend_type>& ranks() const { return live().ranks; }
  backend_type& backend() const { return ranks().backend(); }

  template <class Body>
  void collective(const detail::call& which, vector_view<std::byte> output, const Body& body) {
    detail::rank_context<backend_type>& peers = ranks();
    try {
      // On the host, the call that fails is the one that throws.
      if constexpr (!backend_type::is_host) {
        if (output.size > 0)
          return detail::collective_or_nan(peers, backend(), which, {.rows = detail::as_row(output)}, nullptr,
                                           body);
      }
      peers.collective(backend(), which, body);
    } catch (const error&) {
      // The collective gates send from the executor's scratch space.
      const detail::in_flight_work& left = *peers.peers().in_flight();
      if (left.late_messages) {
        backend().scratch().abandon_if([&](const detail::memory_block& block) {
          return left.message_can_reach({block.data(), static_cast<std::size_t>(block.bytes())});
        });
      }
      throw;
    }
  }

  template <class In, class T>
  void check_pair(vector_view<In> send, vector_view<T> receive, std::int64_t receive_size) const {
    detail::check_view(backend(), "send", send, send.size);
    detail::check_view(backend(), "receive", receive, receive_size);
    detail::check_apart("send", detail::as_row(send), "receive", detail::as_row(receive));
  }

  void check_counts(std::int64_t elements, std::span<const std::int64_t> send_counts,
                    std::span<std::int64_t> receive_counts) const {
    detail::require(std::ssize(send_counts) == size() && std::ssize(receive_counts) == size(),
                    "send_counts and receive_counts have ", send_counts.size(), " and ",
                    receive_counts.size(), " entries; each needs ", size(), ".");
    detail::require(
        detail::is_host_pointer(send_counts.data()) && detail::is_host_pointer(receive_counts.data()),
        "send_counts and receive_counts must be in host memory.");
    for (int peer = 0; peer < size(); ++peer) {
      detail::require(0 <= send_counts[peer] && send_counts[peer] <= elements, "send_counts[", peer, "] is ",
                      send_counts[peer], ", but send has ", elements, " elements left.");
      elements -= send_counts[peer];
    }
  }

  void exchange_ragged(vector_view<const std::byte> send, std::span<const std::int64_t> send_counts,
                       vector_view<std::byte> receive, std::span<std::int64_t> receive_counts,
                       std::int64_t element_bytes, std::optional<error>& refusal) {
    const auto outgoing = state_->ragged.outgoing();
    std::int64_t total = refusal ? -1 : 0;
    for (int peer = 0; peer < size() && !refusal; ++peer) total += send_counts[peer] * element_bytes;
    for (int peer = 0; peer < size(); ++peer)
      outgoing[peer] = {refusal ? 0 : send_counts[peer] * element_bytes, total};

    const auto incoming = state_->ragged.exchange_sizes();
    if (std::ranges::any_of(incoming, [](const auto& block) { return block.source_total < 0; })) {
      refusal = detail::try_together(ranks().peers(), [&] {
        if (refusal) throw error(*refusal);
      });
      return;
    }
    std::int64_t arriving = 0;
    for (const auto& block : incoming) arriving += block.bytes;
    detail::scratch_frame frame(ranks().scratch());
    if (arriving > receive.size) {
      refusal.emplace(errc::overflow,
                      detail::text("receive has ", receive.size / element_bytes, " elements, but ",
                                   arriving / element_bytes, " were sent to rank ", rank(), "."));
      receive =
          frame.take<std::byte>(arriving, "arrivals that do not fit");  // the peers still need this rank
    }
    state_->ragged.exchange_payload(backend(), send.data, receive.data);
    for (int peer = 0; peer < size() && !refusal; ++peer)
      receive_counts[peer] = incoming[peer].bytes / element_bytes;
  }

  std::unique_ptr<state> state_;
};

/// Collective and blocking. Throws the same error on every rank if they disagree on the options.
template <executor Executor, transport Transport>
communicator<Executor> make_communicator(const Executor& exec, Transport& world,
                                         const exchange_options& options = {}) {
  return {exec, world, options};
}

}  // namespace hmoe
