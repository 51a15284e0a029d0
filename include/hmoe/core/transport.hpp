/// @file
/// A transport moves bytes between ranks. docs/transports.md shows how to write one.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <hmoe/exchange/link_costs.hpp>

namespace hmoe {

/// Bytes to send to one rank.
struct outgoing_message {
  int peer = 0;  ///< The rank that receives it.
  const void* data =
      nullptr;             ///< Its first byte, of any alignment. It stays unchanged until the batch is done.
  std::int64_t bytes = 0;  ///< Its length, which is above 0 and may be above 2 GiB.
};

/// Room for bytes from one rank.
struct incoming_message {
  int peer = 0;            ///< The rank that sends it.
  void* data = nullptr;    ///< Where it goes, of any alignment.
  std::int64_t bytes = 0;  ///< Its length. Never write more, even if the peer sends more by mistake.
};

/// Sends and receives that progress together. Messages between two ranks match in order, and have equal sizes
/// on both sides unless `open_sizes` is set. None is empty, and none is to the rank itself. The lists stay
/// valid until the batch is done.
struct batch {
  std::span<const outgoing_message> sends{};     ///< In the order in which each peer receives them.
  std::span<const incoming_message> receives{};  ///< In the order in which each peer sends them.
  std::uint64_t tag = 0;  ///< Names the call. Equal on both sides, unless they are in different calls.
  /// Whether a message may be shorter than its receive. It is equal on both sides, and set only for a
  /// transport that has `transport_features::short_receives`.
  bool open_sizes = false;
  /// hmoe cannot cut messages whose sizes are open. If this is not 0, the transport may cut them to this
  /// size.
  std::int64_t piece_bytes = 0;
  /// Whether messages may be in the views of hmoe's caller, who may free them after a failure. It is equal on
  /// both sides. A transport that discards the messages of a failed batch must not read these.
  bool callers_memory = false;
};

/// The ranks of a job that are to work together, as `run_with_recovery` has agreed them.
struct member_list {
  std::vector<int> ranks{};  ///< Their ranks in the whole job, in rising order, which gives their new ranks.
  std::int64_t generation = 0;  ///< Above that of each earlier list.
  std::uint64_t key = 0;        ///< Random, and so tells this list's messages from those of any other.
};

/// What a transport can do beyond the minimum.
struct transport_features {
  /// Messages only match those of an equal tag. Otherwise hmoe sends the tag ahead, and compares it itself.
  bool matches_tags = false;
  /// `start` takes device memory too. Otherwise hmoe stages it through pinned memory, unless there is
  /// `enqueue`.
  bool device_memory = false;
  /// Any one thread at a time may call it, so split calls can progress in the background.
  bool any_thread = false;
  /// Messages between nodes are best cut to this size; 0 leaves them whole.
  std::int64_t network_message_bytes = 0;
  /// `start` takes batches with `open_sizes`, which saves a decoding step one trip.
  bool short_receives = false;
  /// What its links cost. They choose the algorithm of a dense all-to-all, a plan's counts included, unless
  /// `exchange_options::costs` differs from its defaults.
  link_costs costs{};
  /// No peer can read or write a batch's memory once `abandon` has returned. Otherwise hmoe copies its
  /// caller's small messages, and lets the ranks agree before and after large ones.
  bool withdraws_batches = false;
};

/// How hmoe calls a transport. This default forwards to members of the same names; specialise it to adapt a
/// type that you cannot change. `rank`, `size`, `start` and `test` are required, and the rest are optional.
/// Any of them may throw, which poisons every object that uses the transport.
template <class T>
struct transport_traits {
  /// This rank, from 0 to `size(t) - 1`.
  static int rank(const T& t)
    requires requires { t.rank(); }
  {
    return t.rank();
  }
  /// The number of ranks, which never changes.
  static int size(const T& t)
    requires requires { t.size(); }
  {
    return t.size();
  }
  /// Begins a batch in host memory, without waiting for peers. One batch is in flight at a time.
  static void start(T& t, const batch& b)
    requires requires { t.start(b); }
  {
    t.start(b);
  }
  /// Makes progress, and says whether the batch is done. It does not block: the deadline is hmoe's.
  static bool test(T& t)
    requires requires { t.test(); }
  {
    return t.test();
  }

  /// What the transport can do beyond the minimum, the same on every rank. The default is nothing.
  static transport_features features(const T& t)
    requires requires { t.features(); }
  {
    return t.features();
  }
  /// Ranks with equal names share a node. The default is the host's name.
  static std::string node_name(const T& t)
    requires requires { t.node_name(); }
  {
    return t.node_name();
  }
  /// Appends the peers whose messages are unfinished. The default blames every peer of the batch.
  static void waiting_for(T& t, std::vector<int>& peers)
    requires requires { t.waiting_for(peers); }
  {
    t.waiting_for(peers);
  }
  /// Gives up after a failure. Returns true if the batch's memory will never be touched again.
  static bool abandon(T& t)
    requires requires { t.abandon(); }
  {
    return t.abandon();
  }
  /// After `abandon` has returned false: a function that lists the memory which the batch's messages can
  /// still touch, so that hmoe can free the rest. Any thread may call it, even after the transport has been
  /// destroyed.
  static std::function<std::vector<std::span<const std::byte>>()> late_memory(T& t)
    requires requires { t.late_memory(); }
  {
    return t.late_memory();
  }
  /// Begins a batch in device memory, ordered on a `cudaStream_t`. `test` then says whether it is enqueued.
  static void enqueue(T& t, const batch& b, void* stream)
    requires requires { t.enqueue(b, stream); }
  {
    t.enqueue(b, stream);
  }
  /// A function that makes the work of `enqueue` end, unfinished; the transport cannot be used again. hmoe
  /// calls it from another thread when a batch misses its deadline, at any time, even after the transport has
  /// been destroyed.
  static std::function<void()> interrupter(T& t)
    requires requires { t.interrupter(); }
  {
    return t.interrupter();
  }
  /// Sends a short notice to every other rank, outside any batch and without waiting. Returns whether it
  /// could. Roll calls use it, after a failure.
  static bool notify(T& t, std::string_view notice)
    requires requires { t.notify(notice); }
  {
    return t.notify(notice);
  }
  /// As `notify`, to one other rank. With it, the notices after a failure grow with the ranks, not with their
  /// square. A rank that has waited long also uses it to find out whether its peer is in another call.
  static bool notify_one(T& t, int peer, std::string_view notice)
    requires requires { t.notify_one(peer, notice); }
  {
    return t.notify_one(peer, notice);
  }
  /// The next notice that has arrived, if any. It does not wait for one.
  static std::optional<std::string> poll_notice(T& t)
    requires requires { t.poll_notice(); }
  {
    return t.poll_notice();
  }
};

/// A type for which `transport_traits` gives the four required functions. `check_conformance` tests their
/// behaviour.
template <class T>
concept transport = requires(T& t, const batch& b) {
  { transport_traits<T>::rank(t) } -> std::convertible_to<int>;
  { transport_traits<T>::size(t) } -> std::convertible_to<int>;
  transport_traits<T>::start(t, b);
  { transport_traits<T>::test(t) } -> std::convertible_to<bool>;
};

}  // namespace hmoe
