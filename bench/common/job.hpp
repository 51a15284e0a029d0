// What every tool knows about its job: the common flags, and one rank's view of the others.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include <hmoe/hmoe.hpp>
#if HMOE_WITH_MPI
#include <hmoe/transport/mpi.hpp>
#endif
#if HMOE_WITH_UCX
#include <hmoe/transport/ucx.hpp>
#endif
#if HMOE_WITH_NCCL
#include <hmoe/transport/nccl.hpp>
#endif

#include "common/clock.hpp"
#include "common/gather.hpp"
#include "common/integers.hpp"
#include "common/text.hpp"

namespace hmoe::bench {

enum exit_status : std::uint8_t { success = 0, failure = 1, bad_usage = 2 };

struct job_settings {
  std::string transport = "mpi";
  int ranks = 0;  // 0 leaves them to mpirun
  std::string device;
  std::vector<int> layout;
  std::vector<std::string> algorithms{"auto"};
  double timeout = exchange_options{}.timeout.count();
  std::string json;
  int threads = 1;
  bool no_windows = false;
  std::int64_t message_bytes = 0;
  bool calibrate = false;
  bool uses_split_calls = false;
  bool starts_gpus = true;  // otherwise the tool chooses its GPU and, under mpirun, starts NCCL itself
  std::vector<std::string> command;

  bool on_gpu() const { return device == "cuda"; }
  bool ranks_are_threads() const { return ranks > 0 && transport != "nccl"; }
};

/// Of `flat`, `leader`, `rail` or `auto`.
algorithm algorithm_named(const std::string& name);

using transport_pointer = std::variant<thread_transport*
#if HMOE_WITH_MPI
                                       ,
                                       mpi_transport*
#endif
#if HMOE_WITH_UCX
                                       ,
                                       ucx_transport*
#endif
#if HMOE_WITH_NCCL
                                       ,
                                       nccl_transport*
#endif
                                       >;

/// One rank of a running tool. With `--device cuda`, its GPU is current.
class rank_context {
 public:
  /// Collective. `control` carries the tool's own barriers and gathers, and `data` what is measured, unless
  /// that is to go through UCX.
  rank_context(const job_settings& settings, transport_pointer control, transport_pointer data);

  const job_settings& settings() const { return settings_; }
  int rank() const { return control_.rank(); }
  int size() const { return control_.size(); }
  /// The nodes of `--layout`, or else the real ones.
  const topology& nodes() const { return nodes_; }
  const topology& real_nodes() const { return control_.topology(); }
  const transport_pointer& transport() const { return data_; }

  /// What the common flags say, with the transport's own message size filled in.
  exchange_options exchange(algorithm scheme) const;
  void set_costs(const link_costs& costs) { costs_ = costs; }

  template <class Executor>
  communicator<Executor> make_communicator(const Executor& exec, const exchange_options& options) const {
    return std::visit([&](auto* world) { return hmoe::make_communicator(exec, *world, options); }, data_);
  }

  template <class T, class Executor>
  dispatcher<T, Executor> make_dispatcher(const Executor& exec, const dispatcher_options& options) const {
    return std::visit([&](auto* world) { return hmoe::make_dispatcher<T>(exec, *world, options); }, data_);
  }

  /// Honours `--calibrate`.
  template <class Executor>
  void calibrate(const Executor& exec) {
    if (settings_.calibrate) set_costs(make_communicator(exec, exchange(algorithm::flat)).calibrate());
  }

  /// With the deadline.
  void barrier() { control_.barrier(); }

  /// Every rank's values, in rank order. Their numbers may differ.
  template <class T>
  std::vector<T> gather(const std::vector<T>& mine) {
    return bench::gather(control_, mine);
  }
  std::int64_t sum(std::int64_t mine);

 private:
  const job_settings& settings_;
  communicator<host_executor> control_;
  transport_pointer data_;
  std::shared_ptr<void> own_transport_;
  topology nodes_;
  link_costs costs_;
};

using rank_main = std::function<exit_status(rank_context&)>;

}  // namespace hmoe::bench
