// Times each algorithm at each size. A sample is a burst of calls between barriers, and the algorithms take
// turns.
#pragma once

#include <optional>
#include <vector>

#include "alltoall/settings.hpp"
#include "common/buffer.hpp"
#include "common/native.hpp"
#include "common/timing.hpp"

namespace hmoe::bench {

template <class Executor>
class sweep {
 public:
  sweep(rank_context& context, const sweep_settings& settings, const Executor& exec)
      : context_(context),
        settings_(settings),
        exec_(exec),
        names_(context.settings().algorithms),
        native_(context, exec) {
    context.calibrate(exec);
    for (const std::string& name : names_) {
      communicators_.emplace_back();
      if (name == "native") continue;
      exchange_options options = context.exchange(algorithm_named(name));
      options.network_message_bytes = context.settings().message_bytes;
      communicators_.back().emplace(context.make_communicator(exec, options));
    }
  }

  void run(const sweep_sink& report) {
    for (std::int64_t bytes = settings_.least_bytes;; bytes *= settings_.factor) {
      if (bytes >= context_.size()) measure(bytes / context_.size(), report);
      if (bytes > settings_.most_bytes / settings_.factor) break;
    }
  }

 private:
  /// A burst should last this long, so that ranks leaving the barrier at different times matter little.
  static constexpr double burst_microseconds = 5000;
  static constexpr std::int64_t longest_burst = 1000;

  static std::byte pattern(int source, int destination, std::int64_t index) {
    constexpr std::int64_t word = sizeof(std::uint64_t);
    return static_cast<std::byte>(mix(mix(source, destination), index / word) >> (index % word * CHAR_BIT));
  }

  void measure(std::int64_t block, const sweep_sink& report) {
    std::vector<std::byte> values(block * context_.size());
    for (int peer = 0; peer < context_.size(); ++peer) {
      for (std::int64_t i = 0; i < block; ++i) values[peer * block + i] = pattern(context_.rank(), peer, i);
    }
    send_ = {exec_, values};
    receive_ = {exec_, std::ssize(values)};

    std::vector<double> warm(std::max(settings_.warmup, 1));
    double slowest_us = 0;
    for (std::size_t which = 0; which < names_.size() && settings_.warmup > 0; ++which) {
      for (double& time : warm) time = sample(which, 1);
      slowest_us = std::max(slowest_us, median_of_slowest(context_, warm));
    }
    const std::int64_t burst = slowest_us == 0
                                   ? 1
                                   : std::clamp(static_cast<std::int64_t>(burst_microseconds / slowest_us),
                                                std::int64_t{1}, longest_burst);

    std::vector<std::vector<double>> times(names_.size());
    progress reporter(context_, text(values.size(), " bytes"), settings_.iterations);
    for (int iteration = 0; iteration < settings_.iterations; ++iteration, reporter.step()) {
      for (const std::size_t which : turn_order(names_.size(), iteration))
        times[which].push_back(sample(which, burst));
    }
    for (std::size_t which = 0; which < names_.size(); ++which) {
      sweep_result result{.algorithm = names_[which],
                          .chosen = {},
                          .reason = {},
                          .bytes = std::ssize(values),
                          .time_us = median_of_slowest(context_, times[which])};
      if (settings_.check != 0) result.wrong = context_.sum(count_wrong(which, block));
      if (result.algorithm == "auto") {
        const algorithm_choice choice =
            choose_all_to_all(context_.nodes(), block, context_.exchange(algorithm::automatic).costs);
        result.chosen = name_of(choice.algorithm);
        result.reason = choice.reason;
      }
      report(result);
    }
  }

  /// Seconds per call.
  double sample(std::size_t which, std::int64_t calls) {
    std::optional<communicator<Executor>>& comm = communicators_[which];
    context_.barrier();
    const stopwatch watch;
    for (std::int64_t call = 0; call < calls; ++call) {
      if (comm)
        comm->all_to_all(send_.view(), receive_.view());
      else
        native_.all_to_all(send_.data(), receive_.data(), send_.view().size / context_.size());
    }
    if (comm)
      comm->synchronize();
    else
      native_.synchronize();
    return watch.elapsed().count() / static_cast<double>(calls);
  }

  std::int64_t count_wrong(std::size_t which, std::int64_t block) {
    zero_bytes(exec_, receive_.data(), receive_.view().size);
    sample(which, 1);
    const std::vector<std::byte> got = download(exec_, receive_.view());
    std::int64_t wrong = 0;
    for (int peer = 0; peer < context_.size(); ++peer) {
      for (std::int64_t i = 0; i < block; ++i)
        wrong += got[peer * block + i] != pattern(peer, context_.rank(), i) ? 1 : 0;
    }
    return wrong;
  }

  rank_context& context_;
  const sweep_settings& settings_;
  Executor exec_;
  const std::vector<std::string>& names_;
  buffer<std::byte> send_;
  buffer<std::byte> receive_;
  native_exchange<Executor> native_;
  std::vector<std::optional<communicator<Executor>>> communicators_;
};

}  // namespace hmoe::bench
