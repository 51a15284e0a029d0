// What ranks tell each other while they agree on a job's members.
#pragma once

#include <cstdint>
#include <cstring>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

namespace hmoe::detail {

struct election_notice {
  enum class kind : std::int32_t { invitation, answer, list, leaving, job_done };
  /// Tells these from the other notices of the job's transport.
  static constexpr std::uint64_t mark = 0x686d6f652d6a6f62;
  static constexpr std::int32_t everyone = -1;

  struct fixed_part {
    std::uint64_t marked = mark;
    kind what = kind::invitation;
    std::int32_t from = 0;
    std::int32_t to = everyone;
    std::int32_t from_member = 0;
    std::int64_t generation = 0;  // of a list, its own; otherwise of the last that the sender has seen
    std::uint64_t key = 0;        // the invitation's
  };

  fixed_part head;
  std::vector<int> ranks{};

  /// The greater precedes.
  auto precedence() const { return std::tuple(head.from_member, head.generation, -head.from); }

  std::string encode() const {
    return std::string(reinterpret_cast<const char*>(&head), sizeof head) +
           std::string(reinterpret_cast<const char*>(ranks.data()), ranks.size() * sizeof(int));
  }

  static std::optional<election_notice> decode(const std::string& bytes) {
    election_notice heard;
    if (bytes.size() < sizeof heard.head) return std::nullopt;
    std::memcpy(&heard.head, bytes.data(), sizeof heard.head);
    if (heard.head.marked != mark) return std::nullopt;
    heard.ranks.resize((bytes.size() - sizeof heard.head) / sizeof(int));
    bytes.copy(reinterpret_cast<char*>(heard.ranks.data()), heard.ranks.size() * sizeof(int),
               sizeof heard.head);
    return heard;
  }
};

}  // namespace hmoe::detail
