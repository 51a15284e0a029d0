#include "routing/batch.hpp"

namespace hmoe::test {
namespace {

using CustomGate = on_device;

struct diagonal_gate {
  HMOE_HOST_DEVICE void choose(const gate_token& token) const {
    const auto expert = static_cast<std::int32_t>(token.index() % token.experts());
    token.set_choice(token.k() - 1, expert, token.logit(expert) * token.uniform(4));
  }
  HMOE_HOST_DEVICE void backward(const gradient_token& token) const {
    token.add_logit_gradient(token.expert(1), token.weights_gradient(1) * token.uniform(4));
  }
};

TEST_F(CustomGate, GetsPaddingDrawsAndBackward) {
  const sample data = sample::random(9, 4, 2).in_training();
  check_gate(data, diagonal_gate{}, [&](std::int64_t token, const reals& z) {
    return oracle::choices{{no_expert, static_cast<int>(token % 4)},
                           {0, z[token % 4] * data.draws(token).uniform(4)}};
  });
}

TEST_F(CustomGate, ShowsANanLogitThatItDoesNotRead) {
  const staged batch(sample{1, 2, 2, {1, NAN}});
  EXPECT_TRUE(batch.run(diagonal_gate{}).matches({{no_expert, 0}, {0, NAN}}));
  route_backward(batch.exec, diagonal_gate{}, batch.logits, batch.choices, batch.choices.weights,
                 batch.logits_gradient());
  EXPECT_TRUE(all_close(batch.gradient.read(), {NAN, NAN}));
}

}  // namespace
}  // namespace hmoe::test
