// A step's messages in plain MPI. Computing costs nothing in the model, so these leave it out.
#pragma once

#include <mpi.h>

#include <cstddef>
#include <cstdint>
#include <numeric>
#include <set>
#include <vector>

#include "simulated/batch.hpp"
#include "simulated/clock.hpp"

namespace hmoe::bench {

/// Counts by `MPI_Alltoall`, and then a message each way only between ranks that have rows for each other. A
/// token goes once to each rank that it visits.
inline double time_counts_then_rows(const simulated_batch& batch, int ranks) {
  constexpr int row_bytes = simulated_batch::hidden * sizeof(bfloat16);
  std::vector<int> sent(ranks), received(ranks);
  for (std::int64_t token = 0; token < batch.tokens; ++token) {
    std::set<int> owners;
    for (int choice = 0; choice < simulated_batch::top_k; ++choice)
      owners.insert(static_cast<int>(std::int64_t{batch.ids[token * simulated_batch::top_k + choice]} *
                                     ranks / batch.experts));
    for (const int owner : owners) sent[owner] += owner == world_rank() ? 0 : 1;
  }
  const auto exchange = [&](const std::vector<int>& out, const std::vector<int>& in) {
    std::vector<std::byte> rows((std::reduce(out.begin(), out.end()) + std::reduce(in.begin(), in.end())) *
                                std::size_t{row_bytes});
    std::vector<MPI_Request> requests;
    std::byte* next = rows.data();
    for (int peer = 0; peer < ranks; next += in[peer++] * std::size_t{row_bytes}) {
      if (in[peer] > 0)
        MPI_Irecv(next, in[peer] * row_bytes, MPI_BYTE, peer, 0, MPI_COMM_WORLD, &requests.emplace_back());
    }
    for (int peer = 0; peer < ranks; next += out[peer++] * std::size_t{row_bytes}) {
      if (out[peer] > 0)
        MPI_Isend(next, out[peer] * row_bytes, MPI_BYTE, peer, 0, MPI_COMM_WORLD, &requests.emplace_back());
    }
    MPI_Waitall(static_cast<int>(requests.size()), requests.data(), MPI_STATUSES_IGNORE);
  };
  return microseconds_of([&] {
    MPI_Alltoall(sent.data(), 1, MPI_INT, received.data(), 1, MPI_INT, MPI_COMM_WORLD);
    exchange(sent, received);
    exchange(received, sent);
  });
}

/// Sums every rank's rows inside the nodes, and then across them: through the nodes' first ranks, or with a
/// slice on each rail.
inline double time_two_level_allreduce(const simulated_batch& batch, const topology& nodes, bool on_rails) {
  const int rank = world_rank();
  const int node_size = static_cast<int>(nodes.ranks_of(0).size());
  MPI_Comm node = MPI_COMM_NULL;
  MPI_Comm rail = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, nodes.node_of(rank), rank, &node);
  MPI_Comm_split(MPI_COMM_WORLD, nodes.local_index(rank), rank, &rail);
  const int count = static_cast<int>(batch.x.size());
  const int slice = count / node_size;
  // MPI has no bfloat16, and these have its size.
  std::vector<std::uint16_t> rows(count), sums(count);
  const auto by_leaders = [&] {
    MPI_Reduce(rows.data(), sums.data(), count, MPI_UINT16_T, MPI_SUM, 0, node);
    if (nodes.local_index(rank) == 0)
      MPI_Allreduce(sums.data(), rows.data(), count, MPI_UINT16_T, MPI_SUM, rail);
    MPI_Bcast(rows.data(), count, MPI_UINT16_T, 0, node);
  };
  const auto by_rails = [&] {
    MPI_Reduce_scatter_block(rows.data(), sums.data(), slice, MPI_UINT16_T, MPI_SUM, node);
    MPI_Allreduce(sums.data(), sums.data() + slice, slice, MPI_UINT16_T, MPI_SUM, rail);
    MPI_Allgather(sums.data() + slice, slice, MPI_UINT16_T, rows.data(), slice, MPI_UINT16_T, node);
  };
  const double time = on_rails ? microseconds_of(by_rails) : microseconds_of(by_leaders);
  MPI_Comm_free(&node);
  MPI_Comm_free(&rail);
  return time;
}

}  // namespace hmoe::bench
