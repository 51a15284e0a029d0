#include <bit>

#include "routing/batch.hpp"

namespace hmoe::test {
namespace {

using SameBits = on_device;

/// With one pattern for every NaN, since a GPU's arithmetic makes another than the host's.
std::vector<std::uint32_t> bits_of(const std::vector<float>& values) {
  std::vector<std::uint32_t> bits;
  bits.reserve(values.size());
  for (const float value : values)
    bits.push_back(std::bit_cast<std::uint32_t>(std::isnan(value) ? NAN : value + 0.0F));
  return bits;
}

/// Runs `work(executor, logits, routing, floats)` here and in plain C++ on the host, on awkward logits.
/// `floats` is shaped like the logits.
template <class Work>
void expect_portable_bits(std::int64_t k, const Work& work, float odd_logit = NAN) {
  for (const std::int64_t experts : {12, 256, 300, 516}) {
    sample data = sample::random(16, experts, k);
    for (std::int64_t i = 0; i < 6 * experts; ++i) data.logits[i] *= 40;
    data.logits[1] = data.logits[experts + 5] = odd_logit;
    for (std::int64_t e = 0; e < experts; ++e) data.logits[7 * experts + e] -= 100;
    data.logits[2] = data.logits[2 * experts] = -HUGE_VALF;
    const staged batch(data);
    work(batch.exec, batch.logits, batch.choices, batch.logits_gradient());

    indices ids(16 * k, 77);
    std::vector<float> weights(16 * k);
    std::vector<float> floats(16 * experts, 1);
    work(host_executor({.vectorize = false}), matrix_view{data.logits.data(), 16, experts},
         routing{{ids.data(), 16, k}, {weights.data(), 16, k}}, matrix_view{floats.data(), 16, experts});
    EXPECT_EQ(batch.ids.read(), ids);
    EXPECT_EQ(bits_of(batch.weights.read()), bits_of(weights));
    EXPECT_EQ(bits_of(batch.gradient.read()), bits_of(floats));
  }
}

template <class GateOf>
void expect_portable_gate(std::int64_t k, const GateOf& gate_of) {
  expect_portable_bits(k, [&](const auto& exec, matrix_view<float> logits, const routing& choices,
                              matrix_view<float> gradient) {
    route(exec, gate_of(logits), logits, choices, {.training = true});
    route_backward(exec, gate_of(logits), logits, choices, choices.weights, gradient, {.training = true});
  });
}

TEST_F(SameBits, GatesAgreeWithPlainCpp) {
  const auto check = [](std::int64_t k, auto gate) {
    expect_portable_gate(k, [gate](auto) { return gate; });
  };
  check(5, gates::olmoe);
  check(2, gates::k_top_1{});
  check(2, gates::sam{4});
  check(4, gates::dense_to_sparse{0.7F});
  check(1, gates::switch_top_1{0.3F});
  check(2, gates::sparsemixer{0.3F});
  for (const score_function score :
       {score_function::softmax, score_function::sigmoid, score_function::sqrt_softplus}) {
    expect_portable_gate(4, [score](matrix_view<float> logits) {
      return gates::top_k{score, true, 2.5F, 4, 2, group_score::sum_top2, {logits.row(9), logits.columns}};
    });
  }
  expect_portable_gate(3,
                       [](matrix_view<float> logits) { return gates::noisy_top_k{.noise_logits = logits}; });
}

TEST_F(SameBits, ExpertScalesAndTheirGradientAgreeWithPlainCpp) {
  const auto both_passes = [](const auto& exec, matrix_view<float> logits, const routing& choices,
                              matrix_view<float> floats) {
    // The last token gives up its rows, for the scales and their gradient.
    const std::int64_t last = logits.rows - 1;
    const routing others{choices.ids.slice(0, last), choices.weights.slice(0, last)};
    const gates::top_k gate{.renormalize = true,
                            .expert_scales = {logits.row(last), logits.columns},
                            .expert_scales_gradient = {floats.row(last), logits.columns},
                            .skip_experts = 2};
    route(exec, gates::olmoe, logits, choices);
    route(exec, gate, logits.slice(0, last), others);
    route_backward(exec, gate, logits.slice(0, last), others, others.weights, floats.slice(0, last));
  };
  expect_portable_bits(4, both_passes, 0);
}

TEST_F(SameBits, LossesAgreeWithPlainCpp) {
  const auto all_losses = [](const auto& exec, matrix_view<float> logits, const routing& choices,
                             matrix_view<float> gradient) {
    const auto add = [&](const auto& loss, int place) {
      loss_backward(exec, loss, logits, choices, 0.3F, gradient, {.training = true});
      compute_loss(exec, loss, logits, choices, choices.weights.data + place, {.training = true});
    };
    add(losses::balance{}, 0);
    add(losses::z{}, 1);
    add(losses::importance_and_load{{.noise_logits = logits}}, 2);
  };
  expect_portable_bits(3, all_losses, 0);  // a NaN would hide the losses' bits
}

#if defined(_OPENMP) && !HMOE_TEST_CUDA
TEST_F(SameBits, ThreadsChangeNothing) {
  const sample data = sample::random(1500, 64, 4);
  const staged one(data);
  const staged three(host_executor({.threads = 3}), data);
  for (const staged* batch : {&one, &three}) {
    apply_capacity(batch->exec, {.experts = 64, .keep = keep_order::highest_weight},
                   batch->run(gates::olmoe).choices);
  }
  EXPECT_EQ(one.ids.read(), three.ids.read());
  EXPECT_EQ(one.weights.read(), three.weights.read());
  EXPECT_EQ(one.loss(losses::balance{}), three.loss(losses::balance{}));
}
#endif

}  // namespace
}  // namespace hmoe::test
