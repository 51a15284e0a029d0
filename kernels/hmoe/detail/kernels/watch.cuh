// Barriers and tag checks on the GPU. A failure halts the object's later kernels, and is reported to the
// host.
#pragma once

#include <cstdint>

#include <hmoe/detail/comm/call.hpp>
#include <hmoe/detail/comm/message_list.hpp>
#include <hmoe/detail/comm/node_barrier.hpp>
#include <hmoe/detail/kernels/grid.cuh>

namespace hmoe::detail::kernels {

enum class fault : std::uint8_t { none, deadline, mismatch };

/// In pinned memory, so that the host can poll it without touching the stream.
struct fault_report {
  std::uint64_t found;       // a fault
  std::uint64_t stop;        // set by the host, to end a spin, and before it cuts a batch short
  std::uint64_t unwatched;   // set by the host once it no longer keeps the deadline
  std::uint64_t open_batch;  // the number of the batch that the stream is in; 0 if none
  call during;
};

struct neighbour_report {
  std::uint64_t awaited;  // the number of the barrier; 0 if none
  std::uint64_t waited_nanoseconds;
};

struct fault_reporter {
  std::int32_t* halted;
  fault_report* report;
  call during;

  /// Orders nothing, so it needs no fence.
  __device__ void mark_batch(std::uint64_t number) const {
    *static_cast<volatile std::uint64_t*>(&report->open_batch) = number;
  }

  /// Messages that are already on the stream leave even after a halt. The tag's complement marks them as
  /// stale.
  __device__ std::uint64_t outgoing_tag() const { return *halted == 0 ? during.tag() : ~during.tag(); }

  __device__ void raise(fault why) const {
    if (atomicExch(halted, 1) != 0) return;
    report->during = during;
    store_release(&report->found, static_cast<std::uint64_t>(why));
  }
};

__device__ inline std::uint64_t nanoseconds_now() {
  std::uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

/// By neighbour, each in a thread of its own. Only a host reads the places of a barrier.
struct meet_neighbour {
  /// Shorter waits are routine, and not worth a trip to the host's memory.
  static constexpr std::uint64_t notable_nanoseconds = 100'000;
  /// Between polls of a notable wait.
  static constexpr unsigned sleep_nanoseconds = 1000;

  node_barrier where;
  fault_reporter reporter;
  neighbour_report* reports;
  std::uint64_t timeout_nanoseconds;

  __device__ void operator()(std::int64_t index) const {
    const int neighbour = static_cast<int>(index);
    const std::uint64_t number = where.entered[neighbour] + 1;
    mailbox& theirs = where.box(neighbour, where.self, number);
    const mailbox& mine = where.box(where.self, neighbour, number);
    load_now(&theirs);
    load_now(&mine);
    // A halted rank has not done its part, and must not say that it has.
    if (*reporter.halted != 0) return;
    where.entered[neighbour] = number;
    where.write(theirs, number);
    const std::uint64_t start = nanoseconds_now();
    std::uint64_t waited = 0;
    bool notable = false;
    while (load_acquire(&mine.number) != number) {
      waited = nanoseconds_now() - start;
      if (waited < notable_nanoseconds) continue;
      if (!notable) store_release(&reports[neighbour].awaited, number);
      notable = true;
      // This clock runs on while a job is suspended, so it decides only when the host's cannot.
      if (load_acquire(&reporter.report->stop) != 0 ||
          (waited > timeout_nanoseconds && load_acquire(&reporter.report->unwatched) != 0)) {
        where.withdraw(neighbour);
        reporter.raise(fault::deadline);
        return;
      }
      __nanosleep(sleep_nanoseconds);
    }
    if (notable) {
      store_release(&reports[neighbour].waited_nanoseconds,
                    load_acquire(&reports[neighbour].waited_nanoseconds) + waited);
      store_release(&reports[neighbour].awaited, 0);
    }
    if (mine.tag == where.tag) return;
    // The other neighbours must hear of it too, so the rank halts only when its other threads have posted.
    for (int other = 0; other < where.neighbours;) {
      if (load_acquire(&where.entered[other]) == number ||
          *static_cast<volatile std::int32_t*>(reporter.halted) != 0)
        ++other;
    }
    reporter.raise(fault::mismatch);
  }
};

struct write_tag {
  std::uint64_t* sent;
  std::uint64_t* batches;
  fault_reporter reporter;

  __device__ void operator()(std::int64_t /*only*/) const {
    *sent = reporter.outgoing_tag();
    reporter.mark_batch(++*batches);
  }
};

/// A batch that was cut short may have delivered its tags, and not the rest.
struct close_batch {
  fault_reporter reporter;

  __device__ void operator()(std::int64_t /*only*/) const {
    reporter.mark_batch(0);
    if (load_acquire(&reporter.report->stop) != 0) reporter.raise(fault::deadline);
  }
};

/// Clears each word that it has checked, so that a receive that never happened cannot pass in a replayed
/// graph.
struct check_tag {
  std::uint64_t* received;
  fault_reporter reporter;

  __device__ void operator()(std::int64_t i) const {
    const std::uint64_t tag = reporter.during.tag();
    if (received[i] != tag) reporter.raise(received[i] == ~tag ? fault::deadline : fault::mismatch);
    received[i] = 0;
  }
};

/// `write_tag`, for a batch whose messages start with their tags. By message, and once more.
struct tag_headers {
  header_list sent;
  std::uint64_t* batches;
  fault_reporter reporter;

  __device__ void operator()(std::int64_t i) const {
    if (i == sent.count)
      reporter.mark_batch(++*batches);
    else if (i != sent.own)
      sent[i].tag = reporter.outgoing_tag();
  }
};

/// `close_batch` and `check_tag`, for such a batch. By message, and once more.
struct check_headers {
  header_list received;
  fault_reporter reporter;

  __device__ void operator()(std::int64_t i) const {
    // A batch that was cut short is late, whatever its tags say.
    if (i == received.count || load_acquire(&reporter.report->stop) != 0)
      close_batch{reporter}(0);
    else if (i != received.own)
      check_tag{&received[i].tag, reporter}(0);
  }
};

}  // namespace hmoe::detail::kernels
