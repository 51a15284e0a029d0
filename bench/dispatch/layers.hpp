// A whole step with real experts: plain, or with parts, shadows and replicas.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "dispatch/exchanges.hpp"
#include "dispatch/experts.hpp"

namespace hmoe::bench {

template <class T, class Device>
class plain_layer {
 public:
  plain_layer(const Device& device, const token_batch<T, typename Device::executor>& batch,
              std::shared_ptr<token_exchange<T>> exchange, std::int64_t rows)
      : exchange_(std::move(exchange)),
        training_(batch.settings.backward),
        slots_(std::ssize(exchange_->experts())),
        experts_(device, batch.settings, batch.work, exchange_->experts(), slots_, rows) {}

  void step() {
    exchange_->dispatch();
    const std::span<const std::int32_t> offsets = exchange_->offsets();
    experts_.forward(offsets, 0, exchange_->rows().data, exchange_->outputs().data);
    exchange_->combine();
    if (training_) {
      experts_.clear_gradients();
      T* const gradient = exchange_->combine_backward().data;
      experts_.backward(offsets, 0, gradient, gradient);
      exchange_->dispatch_backward();
    }
    exchange_->synchronize();
  }

  auto gradients() const { return experts_.gradients(slots_); }

 private:
  std::shared_ptr<token_exchange<T>> exchange_;
  bool training_;
  std::int64_t slots_;
  expert_networks<T, Device> experts_;
};

/// Everything that shadowing costs is inside the step: counting, choosing, and moving weights and gradients.
template <class T, class Device>
class optimized_layer {
  using executor = typename Device::executor;
  using number = typename expert_networks<T, Device>::number;

 public:
  optimized_layer(const Device& device, const token_batch<T, executor>& batch, dispatcher_options options)
      : batch_(batch),
        settings_(batch.settings),
        base_(batch.work.base_placement()),
        ranks_(batch.context.make_communicator(batch.exec, options.exchange)),
        counts_(batch.exec, settings_.experts),
        parts_(settings_.parts),
        first_rows_(settings_.parts + 1),
        saved_(settings_.parts) {
    options.spare_slots += settings_.shadow ? settings_.shadow_slots : 0;
    options.max_tokens = batch.work.most_tokens_of_a_part();
    options.inboxes = pipeline_inboxes;
    options.max_inbox_rows = most_rows_of_a_part(options);
    moe_.emplace(batch.context.template make_dispatcher<T>(batch.exec, options));
    moe_->set_placement(base_);
    const std::int64_t rows = options.max_inbox_rows * settings_.parts;
    experts_.emplace(device, settings_, batch.work, base_.experts_of(rank()),
                     ceil_div(settings_.experts, ranks_.size()) + options.spare_slots, rows);
    outputs_ = {batch.exec, settings_.backward ? rows * settings_.hidden : 0};
    if (settings_.shadow) find_rates(rows);
  }

  void step() {
    if (settings_.shadow) shadow_hot_experts();
    plan_parts(*moe_, batch_.chosen(), parts_);
    for (int part = 0; part < settings_.parts; ++part)
      first_rows_[part + 1] = first_rows_[part] + parts_[part].inbox_rows();
    forward_parts(*moe_, parts_, batch_.rows(batch_.x), batch_.rows(batch_.y),
                  [&](int part, const inbox<T>& input, matrix_view<T> output) {
                    experts_->forward(parts_[part].host_offsets(), first_rows_[part], input.rows().data,
                                      output.data);
                    if (!settings_.backward) return;
                    const matrix_view<T> kept = batch_.rows(outputs_).slice(first_rows_[part], output.rows);
                    copy_bytes(batch_.exec, kept.data, output.data,
                               output.rows * output.columns * std::int64_t{sizeof(T)});
                    saved_[part] = kept;
                  });
    if (settings_.backward) backward();
    moe_->synchronize();
  }

  std::int64_t shadowed() const {
    std::int64_t count = 0;
    for (std::int32_t expert = 0; expert < base_.experts(); ++expert)
      count += moe_->placement().replicas_of(expert) > base_.replicas_of(expert) ? 1 : 0;
    return count;
  }

  /// Collective. As the plain layer has them.
  buffer<number> gradients_by_even_placement() {
    const placement even = placement::even(settings_.experts, ranks_.size());
    buffer<number> moved(batch_.exec, slots(even) * experts_->size());
    moe_->move_experts(base_, experts_->gradients(slots(base_)), even, moved.matrix(experts_->size()));
    moe_->synchronize();
    return moved;
  }

 private:
  int rank() const { return ranks_.rank(); }
  std::int64_t slots(const placement& where) const { return std::ssize(where.experts_of(rank())); }

  std::int64_t most_rows_of_a_part(const dispatcher_options& options) const {
    std::int64_t most = 1;
    for (int part = 0; part < settings_.parts; ++part) {
      most = std::max(
          most,
          std::ranges::max(
              dispatch_traffic<T>(options, batch_.work.ids_of_part(part), {.placement = base_}).rank_rows));
    }
    // A shadow first takes its own rank's rows, and levelling then only lightens the busiest ranks.
    return most + (settings_.shadow ? options.max_tokens * settings_.top_k : 0);
  }

  /// Every rank must give the cost model the same inputs.
  void find_rates(std::int64_t rows) {
    // Without the type, nvcc 13.0 drops the designators of an assignment in a template.
    model_ = shadow_options{.max_shadows = settings_.shadow_slots,
                            .hidden = settings_.hidden,
                            .expert_parameters = experts_->size(),
                            .element_bytes = sizeof(T),
                            .parameter_bytes = sizeof(number),
                            .flops_per_second = settings_.flops_per_second,
                            .bytes_per_second = settings_.bytes_per_second,
                            .training = settings_.backward,
                            .topology = ranks_.topology()};
    constexpr std::int64_t telling_rows = 256;  // enough for a product to reach its rate
    if (model_.flops_per_second == 0)
      model_.flops_per_second = std::ranges::min(
          batch_.context.gather(std::vector{experts_->measure_flops(std::min(rows, telling_rows))}));
    if (model_.bytes_per_second != 0) return;
    const link_costs costs = ranks_.calibrate();
    const int nodes = ranks_.topology().nodes();
    model_.bytes_per_second =
        (nodes > 1 ? costs.network_bytes_per_second : costs.local_bytes_per_second) * nodes / ranks_.size();
  }

  void shadow_hot_experts() {
    count_experts(ranks_, batch_.chosen(), counts_.view());
    ranks_.synchronize();
    const std::vector<std::int32_t> counts = download(batch_.exec, counts_.view());
    const placement table =
        shadowed_placement(std::vector<double>(counts.begin(), counts.end()), base_, model_);
    moe_->set_placement(table);
    moe_->move_experts(base_, experts_->parameters(slots(base_)), table, experts_->parameters(slots(table)));
  }

  void backward() {
    experts_->clear_gradients();
    backward_parts(
        *moe_, parts_, batch_.rows(batch_.dy), batch_.rows(batch_.dx),
        [&](int part, const inbox<T>& gradient, matrix_view<T> input_gradient) {
          experts_->backward(parts_[part].host_offsets(), first_rows_[part], gradient.rows().data,
                             input_gradient.data);
        },
        saved_, batch_.dweights.matrix(settings_.top_k));
    moe_->sum_replicas(moe_->placement(), experts_->gradients(slots(moe_->placement())), base_,
                       experts_->gradients(slots(base_)));
  }

  const token_batch<T, executor>& batch_;
  const layer_settings& settings_;
  const placement& base_;
  communicator<executor> ranks_;
  buffer<std::int32_t> counts_;
  buffer<T> outputs_;
  std::optional<expert_networks<T, Device>> experts_;
  std::optional<dispatcher<T, executor>> moe_;
  shadow_options model_;
  std::vector<plan> parts_;
  std::vector<std::int64_t> first_rows_;
  std::vector<matrix_view<const T>> saved_;
};

}  // namespace hmoe::bench
