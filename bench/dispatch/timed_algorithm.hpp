// One algorithm in the comparison: how it is built, timed and checked.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/timing.hpp"
#include "dispatch/layers.hpp"
#if HMOE_WITH_MPI
#include "dispatch/mpi_rivals.hpp"
#endif

namespace hmoe::bench {

template <class T, class Device>
class timed_algorithm {
  using executor = typename Device::executor;

 public:
  timed_algorithm(const Device& device, const token_batch<T, executor>& batch, const std::string& name)
      : batch_(batch), context_(batch.context), settings_(batch.settings) {
    result_.algorithm = name;
    std::shared_ptr<token_exchange<T>> plain;
    std::int64_t plain_rows = settings_.tokens * settings_.top_k;
    const layer_traffic per_choice =
        batch.work.traffic_per_choice(batch.wire_bytes(), settings_.hidden * std::int64_t{sizeof(T)});
    if (name == "copy") {
      plain = exchange_ = std::make_shared<library_exchange<T, executor>>(
          batch, make_dispatcher<T>(batch.exec, batch.options()), plain_rows, dispatch_path::planned, true);
      result_.sent.rank_rows.assign(context_.size(), plain_rows);
    } else if (name == "baseline") {
      result_.sent = per_choice;
      plain_rows = per_choice.rank_rows[context_.rank()];
      plain = exchange_ = std::make_shared<baseline_exchange<T, Device>>(device, batch, plain_rows);
    } else if (is_mpi_rival(name)) {
      plain_rows = per_choice.rank_rows[context_.rank()];
      plain = exchange_ = use_mpi_rival(name == "allgather", plain_rows);
    } else {
      dispatcher_options options = batch.options();
      options.exchange = context_.exchange(algorithm_named(name));
      plain_rows = per_choice.rank_rows[context_.rank()];
      if (settings_.replicas > 0 && settings_.expert_width > 0)
        plain = use_library(options, placement::even(settings_.experts, context_.size()));
      options.spare_slots = static_cast<int>(ceil_div(settings_.replicas, context_.size()));
      exchange_ = use_library(options, batch.work.base_placement());
      if (!plain) plain = exchange_;
      if (settings_.has_optimizations()) optimized_.emplace(device, batch, options);
    }
    if (settings_.expert_width > 0) plain_.emplace(device, batch, plain, plain_rows);
    dispatch_ = [this] { exchange_->dispatch(); };
    combine_ = [this] { exchange_->combine(); };
    if (settings_.graph && name != "baseline") {
      move_tokens();  // connections are made on first use, which cannot be captured
      dispatch_ = device.capture(dispatch_);
      combine_ = device.capture(combine_);
    }
  }
  timed_algorithm(const timed_algorithm&) = delete;
  timed_algorithm& operator=(const timed_algorithm&) = delete;

  void iterate(bool counts) {
    const auto [dispatch_seconds, combine_seconds] = move_tokens();
    const double plain_seconds = plain_ ? timed([&] { plain_->step(); }) : 0;
    const double layer_seconds = optimized_ ? timed([&] { optimized_->step(); }) : plain_seconds;
    if (!counts) return;
    dispatch_times_.push_back(dispatch_seconds);
    combine_times_.push_back(combine_seconds);
    plain_times_.push_back(plain_seconds);
    layer_times_.push_back(layer_seconds);
  }

  layer_result finish() {
    result_.dispatch_us = median_of_slowest(context_, dispatch_times_);
    result_.combine_us = median_of_slowest(context_, combine_times_);
    result_.layer_us = median_of_slowest(context_, layer_times_);
    result_.plain_layer_us = median_of_slowest(context_, plain_times_);
    if (optimized_) result_.shadowed = optimized_->shadowed();
    if (settings_.check != 0)
      result_.wrong = context_.sum(check_marked_rows() + (plain_ ? check_layers() : 0));
    return result_;
  }

 private:
  /// The relative error of one rounding; for float32, of a long sum.
  static constexpr double precision =
      std::is_same_v<T, bfloat16> ? 0x1p-8 : (std::is_same_v<T, float16> ? 0x1p-11 : 0x1p-17);

  std::shared_ptr<token_exchange<T>> use_library(dispatcher_options options, const placement& where) {
    const auto predict = [&] {
      return dispatch_traffic<T>(options, batch_.work.ids_by_rank(),
                                 {.placement = where,
                                  .path = settings_.path(),
                                  .format = settings_.format(),
                                  .combine_format = settings_.combine_format(),
                                  .max_tokens = settings_.step_bound ? settings_.tokens : 0,
                                  .on_gpus = !runs_on_host<executor>});
    };
    options.max_inbox_rows = std::max<std::int64_t>(1, std::ranges::max(predict().rank_rows));
    // With one choice, the replica that a step picks without counting depends on a weight, which the query
    // lacks.
    if (settings_.top_k == 1 && settings_.replicas > 0 && settings_.path() != dispatch_path::planned)
      options.max_inbox_rows = std::max<std::int64_t>(1, context_.size() * settings_.tokens);
    auto moe = context_.template make_dispatcher<T>(batch_.exec, options);
    moe.set_placement(where);
    result_.why_no_windows = moe.why_no_windows();
    result_.memory = workspace_bytes<T>(options, context_.nodes(), context_.rank());
    options.exchange.windows = moe.why_no_windows().empty();
    result_.sent = predict();
    result_.choice = result_.sent.chosen_algorithm;
    return std::make_shared<library_exchange<T, executor>>(batch_, std::move(moe), options.max_inbox_rows,
                                                           settings_.path(), false);
  }

  /// The flags have been checked for MPI and the host.
  std::shared_ptr<token_exchange<T>> use_mpi_rival(bool gathers, [[maybe_unused]] std::int64_t rows) {
    result_.sent = batch_.work.traffic_per_rank(batch_.wire_bytes(), gathers);
#if HMOE_WITH_MPI
    if constexpr (runs_on_host<executor>) {
      if (gathers) return std::make_shared<allgather_exchange<T>>(batch_, rows);
      return std::make_shared<per_rank_exchange<T>>(batch_, rows);
    }
#endif
    return nullptr;
  }

  template <class Work>
  double timed(const Work& work) {
    context_.barrier();
    const stopwatch watch;
    work();
    exchange_->synchronize();
    return watch.elapsed().count();
  }

  std::pair<double, double> move_tokens() {
    const double dispatch_seconds = timed(dispatch_);
    return {dispatch_seconds, timed(combine_)};
  }

  template <class U>
  void clear(const buffer<U>& values) const {
    zero_bytes(batch_.exec, values.data(), values.view().size * std::int64_t{sizeof(U)});
  }

  std::int64_t check_marked_rows() {
    const std::int64_t hidden = settings_.hidden;
    clear(batch_.y);
    zero_bytes(batch_.exec, exchange_->rows().data,
               exchange_->rows().rows * hidden * std::int64_t{sizeof(T)});
    timed(dispatch_);
    const std::optional<token_choices> choices = exchange_->choices_of_rows();
    upload(batch_.exec, exchange_->outputs().data, choices ? marked_tokens(*choices) : marked_rows());
    timed(combine_);
    return batch_.work.wrong_marked_tokens(download_floats(batch_.exec, batch_.y.view()));
  }

  std::vector<T> arrivals(std::int64_t rows) const {
    if (settings_.quantizes()) return dequantized(rows);
    return download(batch_.exec, vector_view{exchange_->rows().data, rows * settings_.hidden});
  }

  /// [slot][column]
  std::vector<float> marks() const {
    const std::span<const std::int32_t> experts = exchange_->experts();
    return tabulate<float>(std::ssize(experts), settings_.hidden,
                           [&](auto slot, auto column) { return workload::mark(experts[slot], column); });
  }

  std::vector<T> marked_rows() {
    const std::int64_t hidden = settings_.hidden;
    const std::span<const std::int32_t> offsets = exchange_->offsets();
    const std::vector<float> signs = marks();
    std::vector<T> rows = arrivals(offsets.back());
    for (std::int64_t slot = 0; slot + 1 < std::ssize(offsets); ++slot) {
      for (std::int64_t i = offsets[slot] * hidden; i < offsets[slot + 1] * hidden; i += hidden) {
        for (std::int64_t column = 0; column < hidden; ++column)
          rows[i + column] = T(static_cast<float>(rows[i + column]) * signs[slot * hidden + column]);
      }
    }
    return rows;
  }

  std::vector<T> marked_tokens(const token_choices& choices) {
    const std::int64_t count = choices.slots.rows * settings_.top_k;
    const auto slots = download(batch_.exec, vector_view{choices.slots.data, count});
    const auto weights = download(batch_.exec, vector_view{choices.weights.data, count});
    const std::vector<float> signs = marks();
    const std::vector<T> rows = arrivals(choices.slots.rows);
    return tabulate<T>(choices.slots.rows, settings_.hidden, [&](std::int64_t row, std::int64_t column) {
      float factor = 0;
      for (std::int64_t i = row * settings_.top_k; i < (row + 1) * settings_.top_k; ++i)
        factor += slots[i] == no_expert ? 0 : weights[i] * signs[slots[i] * settings_.hidden + column];
      return factor * static_cast<float>(rows[row * settings_.hidden + column]);
    });
  }

  std::vector<T> dequantized(std::int64_t rows) const {
    const std::vector<float> values = batch_.work.decoded(download(
        batch_.exec, vector_view{exchange_->quantized_rows(), rows * batch_.work.packed_rows().bytes}));
    return tabulate<T>(1, std::ssize(values),
                       [&](std::int64_t /*row*/, std::int64_t i) { return values[i]; });
  }

  /// The plain layer against the definition, and the optimized one against the plain one.
  std::int64_t check_layers() {
    const auto outputs_of = [&](auto& layer) {
      clear(batch_.y);
      clear(batch_.dx);
      clear(batch_.dweights);
      timed([&] { layer.step(); });
      return std::array{download_floats(batch_.exec, batch_.y.view()),
                        download_floats(batch_.exec, batch_.dx.view()),
                        download_floats(batch_.exec, batch_.dweights.view())};
    };
    const auto plain = outputs_of(*plain_);
    std::int64_t wrong = batch_.work.wrong_layer_tokens(plain[0], precision);
    if (!optimized_) return wrong;
    const auto optimized = outputs_of(*optimized_);
    const std::array widths{settings_.hidden, settings_.hidden, settings_.top_k};
    for (std::size_t i = 0; i < widths.size(); ++i)
      wrong += wrong_rows(optimized[i], plain[i], widths[i], precision);
    if (!settings_.backward) return wrong;
    const auto expected = plain_->gradients();
    return wrong + wrong_rows(download_floats(batch_.exec, optimized_->gradients_by_even_placement().view()),
                              download_floats(batch_.exec,
                                              vector_view{expected.data, expected.rows * expected.columns}),
                              expected.columns, precision);
  }

  const token_batch<T, executor>& batch_;
  rank_context& context_;
  const layer_settings& settings_;
  layer_result result_;
  std::shared_ptr<token_exchange<T>> exchange_;
  std::optional<plain_layer<T, Device>> plain_;
  std::optional<optimized_layer<T, Device>> optimized_;
  std::function<void()> dispatch_;
  std::function<void()> combine_;
  std::vector<double> dispatch_times_;
  std::vector<double> combine_times_;
  std::vector<double> layer_times_;
  std::vector<double> plain_times_;
};

/// `Device` has `exec`, `number<T>`, `multiply`, `convert`, `keep_where_positive`, `copy_runs` and `capture`.
template <class Device>
layer_findings compare(const Device& device, rank_context& context, const layer_settings& settings) {
  context.calibrate(device.exec);
  const workload work(context, settings);
  const auto run_with = [&]<class T>(T) {
    const token_batch<T, typename Device::executor> batch(context, settings, work, device.exec);
    std::deque<timed_algorithm<T, Device>> algorithms;
    for (const std::string& name : context.settings().algorithms)
      algorithms.emplace_back(device, batch, name);
    progress reporter(context, "iterations", settings.warmup + settings.iterations);
    for (int iteration = -settings.warmup; iteration < settings.iterations; ++iteration, reporter.step()) {
      for (const std::size_t which : turn_order(algorithms.size(), iteration))
        algorithms[which].iterate(iteration >= 0);
    }
    layer_findings found{.expert_loads = work.expert_loads(),
                         .least_network_bytes = work.remote_visits() * batch.wire_bytes(),
                         .results = {}};
    for (timed_algorithm<T, Device>& one : algorithms) found.results.push_back(one.finish());
    return found;
  };
  if (settings.dtype == "f32") return run_with(float{});
  return settings.dtype == "f16" ? run_with(float16{}) : run_with(bfloat16{});
}

}  // namespace hmoe::bench
