// Where each rank of a job is, and the connections to those that have been needed.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <hmoe/detail/transport/ucx_worker.hpp>
#include <hmoe/detail/values/integer_math.hpp>

namespace hmoe::detail {

/// What a process tells the others of itself.
struct ucx_card {
  struct fixed_part {
    std::uint64_t word = 0;       // random; rank 0's first is the job's key
    std::uint64_t name_hash = 0;  // of the job's name
    std::int32_t rank = 0;
    std::int32_t size = 0;
    std::int16_t zero_copy = 0;
    std::int16_t takes_cuda = 0;
    std::uint32_t address_bytes = 0;
  };

  fixed_part head;
  std::string address;

  static ucx_card of(const ucx_worker& worker, int rank, int size, std::string_view job_name) {
    std::uint64_t name_hash = job_name.size();
    for (const char letter : job_name) name_hash = mix(name_hash, static_cast<unsigned char>(letter));
    std::string address = worker.address();
    return {{worker.word(), name_hash, rank, size, worker.zero_copy(), worker.takes_cuda(),
             static_cast<std::uint32_t>(address.size())},
            std::move(address)};
  }

  std::string encode() const {
    return std::string(reinterpret_cast<const char*>(&head), sizeof head) + address;
  }

  /// Takes one off the front of `bytes`.
  static std::optional<ucx_card> decode(std::string_view& bytes) {
    ucx_card card;
    if (bytes.size() < sizeof head) return std::nullopt;
    std::memcpy(&card.head, bytes.data(), sizeof head);
    bytes.remove_prefix(sizeof head);
    if (card.head.address_bytes > bytes.size() || card.head.rank < 0 || card.head.rank >= card.head.size)
      return std::nullopt;
    card.address = bytes.substr(0, card.head.address_bytes);
    bytes.remove_prefix(card.address.size());
    return card;
  }
};

class ucx_directory {
 public:
  ucx_directory(ucx_worker& worker, int rank, int size, std::string_view job_name)
      : worker_(worker), rank_(rank), cards_(size), links_(size) {
    cards_[rank] = ucx_card::of(worker, rank, size, job_name);
  }

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(cards_.size()); }
  const std::vector<ucx_card>& cards() const { return cards_; }
  const ucx_card& own_card() const { return cards_[rank_]; }

  /// Random, the same on all ranks, and 0 until every card is known.
  std::uint64_t job_key() const { return job_key_; }
  void set_job_key(std::uint64_t key) { job_key_ = key; }

  /// The process on the card becomes its rank.
  void enter(const ucx_card& card) {
    const int peer = card.head.rank;
    if (peer == rank_ || card.head.word == cards_.at(peer).head.word) return;
    links_[peer].reset();
    cards_[peer] = card;
  }

  /// It connects on first use, since each connection holds a descriptor.
  const ucx_link& link(int peer) {
    std::unique_ptr<ucx_link>& known = links_.at(peer);
    if (!known)
      known = std::make_unique<ucx_link>(worker_.handle(), ucx_link::to_worker(cards_[peer].address));
    return *known;
  }
  /// To the process whose card had this word, which may since have been replaced.
  const ucx_link& link(int peer, std::uint64_t word) {
    return cards_.at(peer).head.word == word ? link(peer) : to_the_replaced_;
  }
  /// Null if it has not been used.
  const ucx_link* used_link(int peer) const { return links_[peer].get(); }
  bool is_lost(int peer) const { return links_[peer] && links_[peer]->broken(); }

 private:
  ucx_worker& worker_;
  int rank_;
  std::uint64_t job_key_ = 0;
  std::vector<ucx_card> cards_;
  std::vector<std::unique_ptr<ucx_link>> links_;
  ucx_link to_the_replaced_{UCS_ERR_CONNECTION_RESET};
};

using byte_gather = std::function<void(std::span<const std::byte>, std::span<std::byte>)>;

/// Collective. Every rank's card. `own()` gives this rank's, and if it throws, all ranks do.
template <class Own>
std::vector<ucx_card> gather_cards(int size, const byte_gather& all_gather, const Own& own) {
  std::string mine;
  std::int64_t length = 0;  // negative for the text of a failure
  try {
    mine = own().encode();
    length = std::ssize(mine);
  } catch (const std::exception& failure) {
    mine = cause_of(failure);
    length = -std::ssize(mine);
  }
  std::vector<std::int64_t> lengths(size);
  all_gather(std::as_bytes(std::span(&length, 1)), std::as_writable_bytes(std::span(lengths)));
  const std::int64_t longest = std::max(std::ranges::max(lengths), -std::ranges::min(lengths));
  // Far above a worker's address, which has some tens of bytes for each device.
  constexpr std::int64_t longest_card = std::int64_t{1} << 20;
  const char* const misplaced = "all_gather must put each rank's bytes in its place, in rank order.";
  require(longest >= std::ssize(mine) && longest <= longest_card, misplaced);
  mine.resize(longest);
  std::string all(longest * size, '\0');
  all_gather(std::as_bytes(std::span(mine)), std::as_writable_bytes(std::span(all)));

  std::vector<ucx_card> cards;
  for (int peer = 0; peer < size; ++peer) {
    std::string_view bytes = std::string_view(all).substr(peer * longest, longest);
    if (lengths[peer] < 0) fail(errc::backend, "on rank ", peer, ", ", bytes.substr(0, -lengths[peer]));
    std::optional<ucx_card> card = ucx_card::decode(bytes);
    require(card && card->head.rank == peer && card->head.size == size, misplaced);
    cards.push_back(std::move(*card));
  }
  return cards;
}

}  // namespace hmoe::detail
