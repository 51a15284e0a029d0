// A routing scope without its type, so that each call is compiled once for a backend.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <type_traits>

#include <hmoe/core/view.hpp>

namespace hmoe::detail {

/// A communicator's operations. They move 32-bit words, which is all that `routing_scope` asks of one.
struct rank_operations {
  using words = vector_view<std::int32_t>;

  void (*all_gather)(void* ranks, words own, words all);
  void (*all_to_all)(void* ranks, words send, words receive);
  /// The ranks of the caller's node; none if the communicator has no topology.
  std::span<const int> (*node_ranks)(void* ranks);
};

template <class Ranks>
struct operations_of {
  static void all_gather(void* ranks, rank_operations::words own, rank_operations::words all) {
    static_cast<Ranks*>(ranks)->all_gather(own, all);
  }
  static void all_to_all(void* ranks, rank_operations::words send, rank_operations::words receive) {
    static_cast<Ranks*>(ranks)->all_to_all(send, receive);
  }
  static std::span<const int> node_ranks([[maybe_unused]] void* ranks) {
    if constexpr (requires(Ranks& typed) { typed.topology(); }) {
      Ranks& typed = *static_cast<Ranks*>(ranks);
      return typed.topology().ranks_of(typed.topology().node_of(typed.rank()));
    } else {
      return {};
    }
  }

  static constexpr rank_operations table{all_gather, all_to_all, node_ranks};
};

/// It refers to the caller's executor or communicator, and lasts for one call.
template <class Backend>
class any_scope {
 public:
  /// This rank's tokens alone.
  explicit any_scope(Backend& backend) : backend_(&backend) {}

  template <class Ranks>
  any_scope(Backend& backend, Ranks& ranks)
      : backend_(&backend),
        ranks_(const_cast<std::remove_const_t<Ranks>*>(std::addressof(ranks))),
        operations_(&operations_of<Ranks>::table),
        rank_(ranks.rank()),
        size_(ranks.size()) {}

  Backend& backend() const { return *backend_; }
  /// True even for a communicator of one rank.
  bool is_collective() const { return operations_ != nullptr; }
  int rank() const { return rank_; }
  int size() const { return size_; }

  // These three need a collective scope.
  template <class T>
  void all_gather(vector_view<T> own, vector_view<T> all) const {
    operations_->all_gather(ranks_, as_words(own), as_words(all));
  }
  template <class T>
  void all_to_all(vector_view<T> send, vector_view<T> receive) const {
    operations_->all_to_all(ranks_, as_words(send), as_words(receive));
  }
  std::span<const int> node_ranks() const { return operations_->node_ranks(ranks_); }

 private:
  template <class T>
  static rank_operations::words as_words(vector_view<T> view) {
    constexpr std::int64_t word_bytes = sizeof(std::int32_t);
    static_assert(sizeof(T) % word_bytes == 0);
    return {reinterpret_cast<std::int32_t*>(view.data), view.size * std::int64_t{sizeof(T)} / word_bytes};
  }

  Backend* backend_;
  void* ranks_ = nullptr;
  const rank_operations* operations_ = nullptr;
  int rank_ = 0;
  int size_ = 1;
};

/// Of the routing scopes, those that are not executors.
template <class Scope>
concept communicates = requires(Scope& ranks, rank_operations::words data) { ranks.all_gather(data, data); };

template <class Scope>
auto& backend_in(Scope& scope) {
  if constexpr (communicates<Scope>) {
    return backend_of(scope.executor());
  } else {
    return backend_of(scope);
  }
}

/// Runs a call that is collective if the scope is. If it throws, a communicator is told that this rank has
/// left it.
template <class Scope, class Call>
void counting_refusal([[maybe_unused]] Scope& scope, const Call& call) {
  try {
    call();
  } catch (...) {
    if constexpr (requires { count_refusal(scope); }) count_refusal(scope);
    throw;
  }
}

template <class Scope>
auto erase_scope(Scope& scope) {
  if constexpr (communicates<Scope>) {
    return any_scope(backend_in(scope), scope);
  } else {
    return any_scope(backend_in(scope));
  }
}

}  // namespace hmoe::detail
