// All that a backend must provide. An executor is a shared handle to a backend, and everything above this
// header is written once against these concepts. detail/host/ and detail/cuda/ each hold a backend.
//
// "The stream" is the order in which a backend runs its work. The host's is the calling thread.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <memory_resource>
#include <type_traits>

#include <hmoe/detail/core/block_copy.hpp>
#include <hmoe/detail/core/memory.hpp>
#include <hmoe/detail/core/rows.hpp>
#include <hmoe/detail/core/sharing.hpp>
#include <hmoe/detail/core/steps.hpp>

namespace hmoe::detail {

// The layers above define these.
class checked_transport;
struct message_list;
struct node_barrier;
struct header_list;
template <class Backend>
struct transfer;
struct token_work;
template <class Backend>
struct dispatch_parts;

/// Stands for any functor that a primitive is given.
template <class Result>
struct any_functor {
  static constexpr bool is_latency_critical = false;
  template <class Argument>
  HMOE_HOST_DEVICE Result operator()(const Argument& /*argument*/) const {
    return Result();
  }
};

/// Memory and the stream. Any thread may call these at any time.
template <class B>
concept basic_backend = requires(B& on, void* to, const void* from, std::int64_t bytes) {
  { B::name } -> std::convertible_to<const char*>;  // as errors call it
  // Whether the host may read the executor's memory as soon as the call that wrote it has returned.
  { B::host_can_read } -> std::convertible_to<bool>;
  // Whether work may still run, and fail, after its call has returned.
  { B::asynchronous } -> std::convertible_to<bool>;
  // Whether freeing memory waits for all of the device's work, which may itself be waiting for a peer.
  { B::freeing_waits } -> std::convertible_to<bool>;
  // Whether its ranks reach each other's memory over a link, on which a load waits and a byte is dear.
  { B::windows_cross_links } -> std::convertible_to<bool>;
  // The most items of an `each` that costs no more than an empty one.
  { B::small_step_size } -> std::convertible_to<std::int64_t>;

  { on.memory() } -> std::same_as<std::pmr::memory_resource*>;
  {
    B::host_memory()
  } -> std::same_as<std::pmr::memory_resource*>;     // that both the host and the work can use
  { on.scratch() } -> std::same_as<scratch_stack&>;  // the calling thread's
  on.check_pointer("name", from);                    // throws unless it points into the executor's memory

  on.copy(to, from, bytes);  // on the stream; either side may be host memory
  on.zero(to, bytes);
  { on.idle() } -> std::same_as<bool>;
  on.synchronize();
  { on.capturing() } -> std::same_as<bool>;  // whether work is being recorded in a graph
};

/// The generic steps of steps.hpp, and the copies of block_copy.hpp.
template <class B>
concept step_backend =
    basic_backend<B> && requires(B& on, std::int64_t size, std::int32_t bins, std::int32_t* words) {
      run(on, each(size, any_functor<void>{}), scan(size, any_functor<std::int32_t>{}, words),
          rank_keys(size, bins, any_functor<std::int32_t>{}, words, words));
      run(on, few(size, any_functor<void>{}), limited(each(size, any_functor<void>{}), words));
      copy_blocks(on, size, size, any_functor<block_copy>{});
    };

/// What gates, capacity and losses need.
template <class B>
concept routing_backend = basic_backend<B> && requires(B& on, const token_work& work, std::int64_t size) {
  run(on, each(size, any_functor<void>{}));
  for_each_token(on, work, any_functor<void>{});  // see detail/routing/token.hpp
  run_as_team(on, any_functor<void>{});           // see detail/routing/assignment.hpp
  { tally_stripes(on) } -> std::convertible_to<std::int64_t>;
};

/// `B::device_io` moves the executor's memory over a transport and holds barriers, in the stream's order.
/// Each collective object has one.
template <class IO, class B>
concept device_io_of =
    requires(IO& io, B& on, const std::shared_ptr<B>& backend, checked_transport& peers,
             const message_list& messages, const node_barrier& barrier, const header_list& headers) {
      IO(backend, peers, on.memory());
      typename IO::profiler_range;  // marks a call for profilers, from its name
      IO::resource_owner(backend);  // see `deferred_release`

      io.begin_call(on);  // orders the call after the transport's previous one
      io.exchange(on, messages);
      io.barrier(on, barrier);
      io.barrier_steps(barrier);  // the same, as a tuple of steps
      // The steps before and after a batch whose tags are in its headers. It needs `can_capture`.
      io.open_batch(headers);
      io.close_batch(headers);
      io.finish_call(on);
      { io.can_capture() } -> std::same_as<bool>;  // whether `exchange` needs no help from the host

      io.wait_for_stream(on);  // with the deadline
      io.check();              // throws if earlier work has reported a failure
      {
        io.halted()
      } -> std::same_as<const std::int32_t*>;  // a flag that a failure sets for later work, or null
      io.note_work(on);  // after a failure: memory must outlast what is now on the stream
      { io.ready_to_free() } -> std::same_as<bool>;  // whether earlier calls' scratch space may go
      io.drain();                                    // before the object's memory is freed
      &IO::add_waits;  // adds to `peer_counters` the waits that the host did not see
    };

/// `B::sharing` lets the ranks of a node map each other's memory. Each part throws an error that says why it
/// cannot.
template <class S, class B>
concept sharing_of =
    requires(B& on, typename S::block& block, typename S::mapping& mapping, const typename S::handle& name) {
      requires std::is_trivially_copyable_v<typename S::handle>;  // it names a block for another process
      requires std::constructible_from<typename S::block, B&, const block_terms&>;
      { block.data() } -> std::same_as<std::byte*>;
      { block.name() } -> std::same_as<typename S::handle>;
      block.close_name();  // once the peers have mapped it
      block.claim();       // after that: makes sure that the memory is really there
      requires std::constructible_from<typename S::mapping, B&,
                                       const typename S::handle&>;  // another process's block
      { mapping.data() } -> std::same_as<std::byte*>;
      S::reach(on, name);  // makes another thread's block usable from this one
      { S::queue_of(on) } -> std::same_as<std::uint64_t>;  // equal for threads that share a stream, or else 0
      { S::needs_probe } -> std::convertible_to<bool>;  // whether a mapping may lose writes without an error
      // How long an owner waits for its peers to let go of its block.
      requires !B::freeing_waits || requires { S::longest_wait; };
    };

/// `B::async_queue` runs a dispatcher's split calls in order, beside the caller's own work.
template <class Q, class B>
concept async_queue_of = requires(Q& queue, dispatch_parts<B>& parts, const transfer<B>& job,
                                  std::uint64_t ticket, int max_multiprocessors) {
  Q(parts, max_multiprocessors);
  { queue.submit(job) } -> std::same_as<std::uint64_t>;  // a ticket
  queue.wait(ticket);      // orders the executor's later work after that call, and may throw its failure
  queue.join();            // orders it after all calls, and throws none of their failures
  queue.join_host_work();  // as `join`, for the part of them that runs on the host
  queue.report_failure();  // throws a failure that no `wait` has thrown yet
  queue.close();           // before the dispatcher ends
};

/// What a communicator needs.
template <class B>
concept exchange_backend =
    step_backend<B> && device_io_of<typename B::device_io, B> && sharing_of<typename B::sharing, B>;

/// What a dispatcher needs. rows.hpp describes the jobs.
template <class B>
concept dispatch_backend =
    exchange_backend<B> && async_queue_of<typename B::async_queue, B> &&
    requires(B& on, const scatter_job& scatter, const quantize_job& quantize, const gather_job& gather,
             const weigh_job& weigh, const decode_job& decode) {
      scatter_rows(on, scatter, any_functor<void>{}, few(1, any_functor<void>{}));
      gather_rows(on, gather, few(1, any_functor<void>{}));
      quantize_rows(on, quantize);
      weigh_rows(on, weigh);
      decode_rows(on, decode);
    };

}  // namespace hmoe::detail
