// A block of each rank's memory that the other ranks of its node can read and write.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <hmoe/detail/comm/agreement.hpp>
#include <hmoe/detail/comm/block_registry.hpp>
#include <hmoe/detail/core/sharing.hpp>

namespace hmoe::detail {

template <class Backend>
class window {
  using kind = typename Backend::sharing;
  using registry = block_registry<typename kind::block>;
  using shared_block = std::shared_ptr<typename kind::block>;

 public:
  /// Collective; `bytes` may differ between ranks. If any rank fails, all get null, and the reason in
  /// `why_not`.
  static std::unique_ptr<window> open(Backend& backend, checked_transport& peers, std::int64_t bytes,
                                      std::string& why_not) {
    const std::vector<rank_facts> facts =
        gather(peers, rank_facts{registry::process_identity(), kind::queue_of(backend), bytes});
    std::unique_ptr<window> made;
    std::optional<error> failure = find_shared_queue(facts);
    bool needs_name = false;
    const auto attempt = [&](bool named) {
      made.reset(new window(peers.in_flight(), bytes));
      failure = made->connect(backend, peers, facts, named, needs_name);
    };
    if (!failure) attempt(false);
    if (failure && std::ranges::count(gather(peers, int{needs_name}), 1) > 0) attempt(true);
    if (!failure) return made;
    why_not = cause_of(*failure);
    return nullptr;
  }

  window(const window&) = delete;
  window& operator=(const window&) = delete;
  ~window() {
    if (!blocks_->own) return;
    if (auto later =
            in_flight_->deferral_for({data(), static_cast<std::size_t>(bytes_)}, Backend::asynchronous)) {
      // Only a kernel can still reach the neighbours' blocks, whose memory a mapping would keep.
      if constexpr (Backend::asynchronous)
        later->held = std::move(blocks_);
      else
        later->held = std::move(blocks_->own);
      deferred_releases::add(*std::move(later));
    }
  }

  std::byte* data() const { return blocks_->own->data(); }
  /// Each neighbour's block as this rank sees it, by local index.
  const std::vector<std::byte*>& bases() const { return bases_; }

 private:
  struct rank_facts {
    std::uint64_t process;
    std::uint64_t queue;
    std::int64_t bytes;
  };

  struct offer {
    typename kind::handle name;
    std::uint64_t ticket;
  };

  struct blocks {
    ~blocks() {
      // The peers' blocks are closed before this rank waits for its own to be.
      mappings.clear();
      threads.clear();
      // Only its own GPU's thread can free a block at once, so let that one be the last.
      if constexpr (Backend::freeing_waits)
        poll_for(kind::longest_wait, [&] { return own.use_count() <= 1; });
    }

    shared_block own;
    std::vector<shared_block> threads;
    std::vector<std::unique_ptr<typename kind::mapping>> mappings;
  };

  window(std::shared_ptr<in_flight_work> in_flight, std::int64_t bytes)
      : in_flight_(std::move(in_flight)), bytes_(bytes) {}

  /// On one stream, a rank's barrier would wait for a kernel that is queued behind it.
  static std::optional<error> find_shared_queue(const std::vector<rank_facts>& facts) {
    std::map<std::pair<std::uint64_t, std::uint64_t>, int> first_user;
    for (int rank = 0; rank < std::ssize(facts); ++rank) {
      if (facts[rank].queue == 0) continue;
      const int first = first_user.try_emplace({facts[rank].process, facts[rank].queue}, rank).first->second;
      if (first != rank)
        return error(errc::backend, text("ranks ", first, " and ", rank, " share a CUDA stream."));
    }
    return std::nullopt;
  }

  std::optional<error> connect(Backend& backend, checked_transport& peers,
                               const std::vector<rank_facts>& facts, bool named, bool& needs_name) {
    const auto step = [&](const auto& body) {
      return try_together(peers, [&] {
        try {
          body();
        } catch (const name_needed&) {
          needs_name = true;
          throw;
        }
      });
    };
    const std::span<const int> neighbours = peers.nodes().ranks_of(peers.nodes().node_of(peers.rank()));
    const auto elsewhere = [&](int rank) { return facts[rank].process != registry::process_identity(); };
    block_terms terms{.bytes = bytes_,
                      .for_other_processes = std::ranges::any_of(neighbours, elsewhere),
                      .named = named,
                      .node_ranks = static_cast<int>(neighbours.size()),
                      .outlives_peers = peers.order().outlives_ranks};
    for (const int rank : neighbours)
      terms.node_bytes = std::min(terms.node_bytes + facts[rank].bytes, limits::bytes);

    shared_block& own = blocks_->own;
    if (auto failure = step([&] { own = std::make_shared<typename kind::block>(backend, terms); }))
      return failure;
    const typename registry::entry listed(own);
    const std::vector<offer> offers = gather(peers, offer{own->name(), listed.ticket()});
    auto failure = step([&] {
      for (const int rank : neighbours) attach(backend, offers[rank], elsewhere(rank));
    });
    own->close_name();
    return failure ? failure : step([&] { own->claim(); });
  }

  void attach(Backend& backend, const offer& theirs, bool other_process) {
    if (other_process) {
      bases_.push_back(
          blocks_->mappings.emplace_back(std::make_unique<typename kind::mapping>(backend, theirs.name))
              ->data());
    } else {
      kind::reach(backend, theirs.name);
      bases_.push_back(blocks_->threads.emplace_back(registry::find(theirs.ticket))->data());
    }
  }

  std::shared_ptr<in_flight_work> in_flight_;
  std::int64_t bytes_;
  std::shared_ptr<blocks> blocks_ = std::make_shared<blocks>();
  std::vector<std::byte*> bases_;
};

}  // namespace hmoe::detail
