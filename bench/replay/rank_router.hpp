// One rank's tokens through the case's gate, capacity and losses, and back.
#pragma once

#include <cstdint>
#include <variant>
#include <vector>

#include "common/buffer.hpp"
#include "replay/arithmetic.hpp"
#include "replay/identity_experts.hpp"
#include "replay/run.hpp"

namespace hmoe::replay {

/// The tokens' part of an array of the whole batch; empty if that is.
template <class T>
std::vector<T> rows_of(const std::vector<T>& whole, share tokens, std::int64_t width) {
  if (whole.empty()) return {};
  return {whole.begin() + tokens.first * width, whole.begin() + (tokens.first + tokens.size) * width};
}

template <class Executor>
class rank_router {
 public:
  rank_router(const Executor& exec, bench::rank_context& context, const routing_case& input)
      : exec_(exec),
        context_(context),
        input_(input),
        tokens_(input.tokens, context.size(), context.rank()),
        ranks_(context.make_communicator(
            exec, context.exchange(bench::algorithm_named(context.settings().algorithms.front())))),
        host_logits_(
            input.layer
                ? router_logits(*input.layer,
                                matrix_view{input.layer->x.data(), input.tokens, input.layer->hidden}.slice(
                                    tokens_.first, tokens_.size))
                : rows_of(input.logits, tokens_, input.columns)),
        logits_(exec, host_logits_),
        bias_(exec, input.bias),
        expert_scales_(exec, input.expert_scales),
        noise_logits_(exec, rows_of(input.noise_logits, tokens_, input.experts)),
        mask_(exec, rows_of(input.mask, tokens_, 1)),
        table_(exec, input.table),
        given_ids_(exec, rows_of(input.given_ids, tokens_, input.top_k)),
        token_ids_(exec, rows_of(input.token_ids, tokens_, 1)),
        ids_(exec, tokens_.size * input.top_k),
        ids_before_drop_(exec, tokens_.size * input.top_k),
        chosen_ids_(exec, input.balances_routed_ids ? tokens_.size * input.top_k : 0),
        counts_(exec, input.experts),
        weights_(exec, tokens_.size * input.top_k),
        weights_before_drop_(exec, tokens_.size * input.top_k),
        loss_(exec, 1),
        logit_gradient_(exec, input.layer ? tokens_.size * input.columns : 0),
        identity_weights_(exec, has_identity_experts() ? tokens_.size : 0),
        identity_gradient_(exec, has_identity_experts() && input.layer
                                     ? identity_weights_gradient(*input.layer, tokens_)
                                     : std::vector<float>()) {}

  share tokens() const { return tokens_; }
  routing choices() const { return {ids_.matrix(input_.top_k), weights_.matrix(input_.top_k)}; }

  /// Sets the results that routing alone gives.
  void forward(batch_results& results) {
    std::visit([&](const auto& gate) { route(ranks_, bound(gate), logits(), choices(), options()); },
               input_.gate);
    results.kept = results.requested = counts();
    bench::upload(exec_, ids_before_drop_.data(), read(ids_));
    bench::upload(exec_, weights_before_drop_.data(), read(weights_));
    if (input_.capacity) {
      apply_capacity(ranks_, *input_.capacity, choices());
      results.kept = counts();
    }
    add_scalars(results);
    results.ids = context_.gather(read(ids_));
    results.weights = context_.gather(read(weights_));
    if (has_identity_experts()) results.identity_weights = context_.gather(read(identity_weights_));
  }

  /// Gives the gradient of this rank's logits, and overwrites `weights_gradient`.
  std::vector<float> backward(matrix_view<float> weights_gradient) {
    const routing before_drop{ids_before_drop_.matrix(input_.top_k),
                              weights_before_drop_.matrix(input_.top_k)};
    if (input_.capacity)
      capacity_backward(ranks_, *input_.capacity, choices(), before_drop.weights, weights_gradient);
    std::visit(
        [&](const auto& gate) {
          route_backward(ranks_, bound(gate), logits(), before_drop, weights_gradient,
                         logit_gradient_.matrix(input_.columns), options());
        },
        input_.gate);
    return read(logit_gradient_);
  }

 private:
  matrix_view<const float> logits() const { return {logits_.data(), tokens_.size, input_.columns}; }

  bool has_identity_experts() const {
    const auto* const top_k = std::get_if<gates::top_k>(&input_.gate);
    return top_k != nullptr && top_k->identity_experts > 0;
  }

  route_options options() const {
    route_options batch = input_.draws;
    batch.mask = mask_.view();
    batch.first_token = tokens_.first;
    return batch;
  }

  /// The gate, with this rank's arrays.
  template <class Gate>
  Gate bound(Gate gate) const {
    if constexpr (std::same_as<Gate, gates::top_k>) {
      gate.bias = bias_.view();
      gate.expert_scales = expert_scales_.view();
      gate.token_ids = token_ids_.view();
      if (input_.ids_from != id_source::logits)
        gate.given_ids = (input_.ids_from == id_source::table ? table_ : given_ids_).matrix(input_.top_k);
      if (input_.balances_routed_ids) gate.chosen_ids = chosen_ids_.matrix(input_.top_k);
      gate.identity_weights = identity_weights_.view();
      gate.identity_weights_gradient = identity_gradient_.view();
    } else if constexpr (std::same_as<Gate, gates::noisy_top_k>) {
      if (input_.draws.training) gate.noise_logits = noise_logits_.matrix(input_.experts);
    } else if constexpr (std::same_as<Gate, gates::hash>) {
      gate.token_ids = token_ids_.view();
      if (!input_.table.empty()) gate.table = table_.matrix(input_.top_k);
    } else if constexpr (std::same_as<Gate, gates::balanced>) {
      gate.max_tokens = bench::ceil_div(input_.tokens, ranks_.size());
    }
    return gate;
  }

  template <class T>
  std::vector<T> read(const bench::buffer<T>& values) {
    ranks_.synchronize();
    return bench::download(exec_, values.view());
  }

  std::vector<std::int32_t> counts() {
    count_experts(ranks_, choices(), counts_.view());
    return read(counts_);
  }

  template <class Loss>
  float loss(const Loss& which) {
    compute_loss(ranks_, which, logits(), choices(), loss_.data(), options());
    return read(loss_).front();
  }

  losses::balance bound_balance(losses::balance balance) const {
    if (input_.balances_routed_ids) {
      const bool is_top_k = std::holds_alternative<gates::top_k>(input_.gate);
      balance.routed_ids = (is_top_k ? chosen_ids_ : ids_before_drop_).matrix(input_.top_k);
    }
    return balance;
  }

  void add_scalars(batch_results& results) {
    if (input_.has_logits) results.scalars["z_loss"] = loss(losses::z{});
    if (input_.balance_loss) results.scalars["balance_loss"] = loss(bound_balance(*input_.balance_loss));
    if (const auto* const sam = std::get_if<gates::sam>(&input_.gate)) {
      results.scalars["alignment_loss"] = loss(losses::alignment{*sam});
    }
    if (const auto* const noisy = std::get_if<gates::noisy_top_k>(&input_.gate)) {
      results.scalars["importance_and_load_loss"] = loss(losses::importance_and_load{bound(*noisy)});
    }
    if (std::holds_alternative<gates::balanced>(input_.gate)) results.scalars["total_score"] = total_score();
  }

  float total_score() {
    const std::vector<std::int32_t> ids = read(ids_);
    std::vector<float> chosen;
    for (std::int64_t token = 0; token < tokens_.size; ++token) {
      if (ids[token] != no_expert) chosen.push_back(host_logits_[token * input_.experts + ids[token]]);
    }
    double sum = 0;
    for (const float logit : context_.gather(chosen)) sum += logit;
    return static_cast<float>(sum);
  }

  Executor exec_;
  bench::rank_context& context_;
  const routing_case& input_;
  share tokens_;
  communicator<Executor> ranks_;
  std::vector<float> host_logits_;
  bench::buffer<float> logits_, bias_, expert_scales_, noise_logits_;
  bench::buffer<std::int32_t> mask_, table_, given_ids_;
  bench::buffer<std::int64_t> token_ids_;
  bench::buffer<std::int32_t> ids_, ids_before_drop_, chosen_ids_, counts_;
  bench::buffer<float> weights_, weights_before_drop_, loss_, logit_gradient_;
  bench::buffer<float> identity_weights_, identity_gradient_;
};

}  // namespace hmoe::replay
