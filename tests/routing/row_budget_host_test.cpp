// Rows are handed out with no check, so this shows that the hungriest bodies fit their arena.
#include <hmoe/detail/host/token_portable.hpp>
#include <hmoe/detail/routing/definitions.hpp>

#include "routing/batch.hpp"

namespace hmoe::test {
namespace {

struct guarded_backend : detail::host_backend {
  guarded_backend() : host_backend(1, false, std::pmr::new_delete_resource()) {}
};

struct guarded_executor : detail::executor_handle<guarded_backend> {
  guarded_executor() : executor_handle(std::make_shared<guarded_backend>()) {}
};

std::int64_t tally_stripes(const guarded_backend& /*backend*/) { return 1; }

template <class Body>
void for_each_token(guarded_backend& /*backend*/, const detail::token_work& work, const Body& body) {
  constexpr int untouched = -12345;
  const std::int64_t size = work.arena_size();
  std::vector<float> floats(2 * size, untouched);
  indices integers(2 * size, untouched);
  for (std::int64_t index = 0; index < work.tokens; ++index) {
    detail::portable_token token(work, index, {floats.data(), integers.data()}, work.tallies.data);
    body(token);
  }
  EXPECT_EQ(std::count(floats.begin() + size, floats.end(), untouched), size);
  // The other tokens take a second row of integers for each top-k.
  EXPECT_EQ(std::count(integers.begin() + size / 2, integers.end(), untouched), size + size / 2);
}

TEST(RowBudget, HoldsWhenShortRowsAreAsLongAsWideOnes) {
  const guarded_executor exec;
  const auto check_gate_rows = [&](const staged& batch, const auto& gate) {
    route(exec, gate, batch.logits, batch.choices, batch.options);
    batch.choices.ids(0, 1) = no_expert;  // so that the backward pass chooses again
    route_backward(exec, gate, batch.logits, batch.choices, batch.choices.weights, batch.logits_gradient(),
                   batch.options);
  };
  sample data = sample::random(1, 1024, 1022).in_training();
  // A NaN and a group whose scores underflow each take more rows.
  data.logits[5] = NAN;
  data.logits[8] = data.logits[9] = -200;
  const staged batch(data);
  const array<float> noise_gradient(batch.exec, 1024);
  const gates::noisy_top_k noisy{batch.logits, noise_gradient.matrix(1024)};
  for (const score_function score :
       {score_function::softmax, score_function::sigmoid, score_function::sqrt_softplus}) {
    for (const vector_view<const float> bias : {vector_view<const float>{}, {batch.logits.data, 1024}}) {
      gates::top_k gate{score, true, 1, 512, 511, group_score::sum_top2, bias};
      check_gate_rows(batch, gate);
      gate.expert_scales = {batch.logits.data, 1024};
      gate.expert_scales_gradient = noise_gradient.view();
      gate.identity_experts = 1;
      gate.identity_weights_gradient = gate.identity_weights = batch.scalar.view();
      check_gate_rows(batch, gate);
    }
  }
  check_gate_rows(batch, noisy);
  check_gate_rows(staged(sample::random(1, 1024, 2).in_training()), gates::sparsemixer{});
  check_gate_rows(batch, gates::dense_to_sparse{});
  check_gate_rows(staged(sample::random(1, 1024, 1024)), gates::k_top_1{});
  loss_backward(exec, losses::importance_and_load{noisy}, batch.logits, batch.choices, 1,
                batch.logits_gradient(), batch.options);
  loss_backward(exec, losses::alignment{}, batch.logits, batch.choices, 1, batch.logits_gradient(),
                batch.options);
}

}  // namespace
}  // namespace hmoe::test
