// What a rank tells the others when it gives up, or has waited long.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

#include <hmoe/detail/comm/call.hpp>

namespace hmoe::detail {

/// Why a rank stopped waiting. A `verdict` is instead what a roll call has found, and an `inquiry` only asks
/// whether the receiver has made the same calls.
enum class stop_reason : std::uint8_t { deadline, mismatch, failure, heard_another, verdict, inquiry };

struct notice {
  /// Tells these from the other notices on a transport.
  static constexpr std::uint64_t mark = 0x686d6f652d726f6c;

  struct fixed_part {
    std::uint64_t marked = mark;
    int rank = 0;  // of a verdict, the one whose deadline passed
    stop_reason why = stop_reason::deadline;
    call during{};
    recent_calls latest{};
    double timeout = 0;
    bool arrived_late = false;  // it had hardly waited when it heard another
    bool wants_answers = false;
    errc code = errc::timeout;          // of a verdict
    bool suspects_were_silent = false;  // of a verdict
    std::size_t awaited_count = 0;
  };

  fixed_part from;
  std::vector<int> awaited;  // after a failure, the peers that the transport blamed; a verdict's suspects
  std::string
      cause;  // of a failure or a verdict; otherwise what the rank found wrong with its process, if anything

  std::string encode() {
    from.awaited_count = awaited.size();
    return std::string(reinterpret_cast<const char*>(&from), sizeof from) +
           std::string(reinterpret_cast<const char*>(awaited.data()), awaited.size() * sizeof(int)) + cause;
  }

  /// The only kind of notice that a healthy job sends.
  static bool is_inquiry(std::string_view bytes) {
    fixed_part head;
    if (bytes.size() != sizeof head) return false;
    std::memcpy(&head, bytes.data(), sizeof head);
    return head.marked == mark && head.why == stop_reason::inquiry;
  }

  static notice decode(const std::string& bytes) {
    notice heard;
    std::memcpy(&heard.from, bytes.data(), sizeof heard.from);
    heard.awaited.resize(heard.from.awaited_count);
    const std::size_t list_bytes = heard.awaited.size() * sizeof(int);
    bytes.copy(reinterpret_cast<char*>(heard.awaited.data()), list_bytes, sizeof heard.from);
    heard.cause = bytes.substr(sizeof heard.from + list_bytes);
    return heard;
  }
};

}  // namespace hmoe::detail
