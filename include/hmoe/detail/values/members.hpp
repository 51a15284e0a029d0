// A rank's place among the members of a job.
#pragma once

#include <algorithm>
#include <functional>

#include <hmoe/core/transport.hpp>
#include <hmoe/detail/values/require.hpp>

namespace hmoe::detail {

inline int rank_among(const member_list& members, int job_rank, int job_size) {
  const auto own = std::ranges::find(members.ranks, job_rank);
  require(own != members.ranks.end(), "rank ", job_rank, " is not among the members.");
  require(std::ranges::adjacent_find(members.ranks, std::greater_equal{}) == members.ranks.end() &&
              members.ranks.front() >= 0 && members.ranks.back() < job_size,
          "the members must be ranks below ", job_size, ", in rising order.");
  require(members.generation >= 0 && members.key != 0,
          "the members need a key, and a generation that is not negative.");
  return static_cast<int>(own - members.ranks.begin());
}

}  // namespace hmoe::detail
