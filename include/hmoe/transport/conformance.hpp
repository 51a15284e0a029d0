/// @file
/// Tests a transport against the rules that hmoe relies on. It needs no test framework.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <deque>
#include <memory>
#include <memory_resource>
#include <numeric>
#include <vector>

#include <hmoe/detail/transport/batch_rules.hpp>
#include <hmoe/hmoe.hpp>

namespace hmoe {

/// All ranks must give the same values.
struct conformance_options {
  /// The deadline of each wait.
  std::chrono::duration<double> timeout = detail::default_timeout;
  /// The longest message. The default is past the buffers in which sockets and MPI hide a send that blocks.
  std::int64_t large_message_bytes = std::int64_t{8} << 20;
};

namespace detail {

/// Floats in the executor's memory.
template <class Backend>
class sample {
 public:
  sample(Backend& backend, std::pmr::memory_resource* memory, const std::vector<float>& values)
      : backend_(backend), block_(memory, std::ssize(values) * std::int64_t{sizeof(float)}, "a sample") {
    backend.copy(block_.data(), values.data(), block_.bytes());
    backend.synchronize();
  }

  vector_view<float> view() const {
    return {block_.data<float>(), block_.bytes() / std::int64_t{sizeof(float)}};
  }
  matrix_view<float> matrix(std::int64_t columns) const {
    return {view().data, view().size / columns, columns};
  }

  void expect(const std::vector<float>& expected) const {
    std::vector<float> values(expected.size());
    backend_.copy(values.data(), block_.data(), block_.bytes());
    backend_.synchronize();
    const auto wrong = std::ranges::mismatch(values, expected).in1;
    if (wrong != values.end()) fail(errc::backend, "element ", wrong - values.begin(), " is wrong.");
  }

 private:
  Backend& backend_;
  memory_block block_;
};

template <class Executor>
class library_rules {
  using floats = sample<typename Executor::backend_type>;

 public:
  library_rules(const Executor& exec, any_transport& world)
      : exec_(exec), rank_(world.rank()), size_(world.size()) {}

  template <class Transport>
  void check(Transport& world, const exchange_options& options) {
    follow(
        "an all-to-all delivers every block", [&] { return make_communicator(exec_, world, options); },
        [&](auto& comm) { all_to_all(comm); });
    const dispatcher_options layer{
        .experts = size_, .top_k = 1, .hidden = width, .max_tokens = size_, .exchange = options};
    follow(
        "tokens reach their experts and come back",
        [&] { return make_dispatcher<float>(exec_, world, layer); }, [&](auto& moe) { round_trip(moe); });
  }

  /// Of a block or a token, in floats: several pieces, and a short last one.
  static constexpr std::int64_t width = 101;
  static constexpr std::int64_t piece_bytes = 128;

 private:
  template <class Make, class Use>
  void follow(const char* rule, const Make& make, const Use& use) {
    try {
      auto object = make();
      in_flight_->late_messages = true;
      use(object);
      in_flight_->late_messages = false;
      samples_.clear();
    } catch (const error& failure) {
      break_rule(rule, cause_of(failure));
    }
  }

  /// A row for each rank; `value(peer)` is its first element.
  template <class Value>
  std::vector<float> rows(const Value& value) const {
    std::vector<float> all(size_ * width);
    for (std::int64_t i = 0; i < std::ssize(all); ++i)
      all[i] = static_cast<float>(value(static_cast<int>(i / width)) + i % width);
    return all;
  }
  std::vector<float> outgoing() const {
    return rows([&](int peer) { return rank_ * size_ + peer; });
  }
  std::vector<float> incoming() const {
    return rows([&](int peer) { return peer * size_ + rank_; });
  }
  std::vector<float> blank() const { return std::vector<float>(size_ * width, -1); }

  const floats& keep(const std::vector<float>& values) {
    return samples_.emplace_back(backend_of(exec_), &memory_, values);
  }

  void all_to_all(communicator<Executor>& comm) {
    const floats& from = keep(outgoing());
    const floats& to = keep(blank());
    comm.all_to_all(from.view(), to.view());
    comm.synchronize();
    to.expect(incoming());
  }

  /// Token t goes to the one expert of rank t.
  void round_trip(dispatcher<float, Executor>& moe) {
    std::vector<std::int32_t> experts(size_);
    std::iota(experts.begin(), experts.end(), 0);
    const matrix_view<std::int32_t> ids{reinterpret_cast<std::int32_t*>(keep(blank()).view().data), size_, 1};
    backend_of(exec_).copy(ids.data, experts.data(), size_ * std::int64_t{sizeof(std::int32_t)});
    const floats& weights = keep(std::vector<float>(size_, 1));
    const floats& tokens = keep(outgoing());
    const floats& arrived = keep(blank());
    const floats& output = keep(blank());
    const plan made = moe.plan(routing{ids, weights.matrix(1)});
    moe.dispatch(made, tokens.matrix(width), arrived.matrix(width));
    moe.begin_combine(made, arrived.matrix(width), output.matrix(width)).wait();
    moe.synchronize();
    arrived.expect(incoming());
    output.expect(outgoing());
  }

  Executor exec_;
  int rank_;
  int size_;
  std::shared_ptr<in_flight_work> in_flight_ = std::make_shared<in_flight_work>();
  guarded_memory memory_{backend_of(exec_).memory(), in_flight_, false};
  std::deque<floats> samples_;
};

}  // namespace detail

/// Collective and blocking; use three ranks or more. Throws an error that names the first rule that `world`
/// breaks. With a GPU's executor it covers device memory too. The last rules end in `abandon`, if the
/// transport has it or `matches_tags`, so do not use `world` afterwards.
template <executor Executor, transport Transport>
void check_conformance(const Executor& exec, Transport& world, const conformance_options& options = {}) {
  detail::check_timeout(options.timeout);
  detail::require_in_range("large_message_bytes", options.large_message_bytes, 1, limits::bytes);
  detail::erased_transport<Transport> erased(world);
  detail::batch_rules batches(erased, options.timeout);
  batches.check_traffic(options.large_message_bytes);

  detail::library_rules<Executor> library(exec, erased);
  library.check(world, {.topology = topology::from_sizes(std::vector(erased.size(), 1)),
                        .timeout = options.timeout,
                        .network_message_bytes = library.piece_bytes});
  library.check(world, {.timeout = options.timeout});

  constexpr bool can_abandon = requires { transport_traits<Transport>::abandon(world); };
  if (can_abandon || erased.features().matches_tags) batches.check_failure();
}

/// As above, in host memory.
template <transport Transport>
void check_conformance(Transport& world, const conformance_options& options = {}) {
  check_conformance(host_executor(), world, options);
}

}  // namespace hmoe
