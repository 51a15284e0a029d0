// A GPU call returns before its exchanges have run. If one fails, the results must not look right.
#include "routing/batch.hpp"

namespace hmoe::test {
namespace {

using FailedExchange = on_device;

/// Two ranks that hold the same tokens. After `sound_calls`, exchanges deliver what a failed communicator's
/// do.
struct failing_ranks {
  cuda_executor exec;
  int sound_calls;

  const cuda_executor& executor() const { return exec; }
  static int rank() { return 1; }
  static int size() { return 2; }

  template <class T>
  void all_gather(vector_view<T> own, vector_view<T> all) {
    const std::int64_t bytes = own.size * std::int64_t{sizeof(T)};
    for (int other = 0; other < size(); ++other)
      backend_of(exec).copy(all.data + other * own.size, own.data, bytes);
    if (--sound_calls < 0) cudaMemsetAsync(all.data, 0xff, size() * bytes, exec.stream());
  }
  template <class T>
  void all_to_all(vector_view<T> /*send*/, vector_view<T> /*receive*/) {
    FAIL() << "sums this small are gathered";
  }
};

/// Fails each of the call's exchanges in turn, and then none.
void check_each_failure(const array<float> staged::* result,
                        const std::function<void(failing_ranks&, const staged&)>& call) {
  for (int sound_calls = 0;; ++sound_calls) {
    const staged batch(sample::random(3, 4, 1));
    failing_ranks ranks{batch.exec, sound_calls};
    call(ranks, batch);
    const bool failed = ranks.sound_calls < 0;
    EXPECT_EQ(std::isnan((batch.*result).read()[0]), failed) << "after " << sound_calls << " exchanges";
    if (!failed) return;
  }
}

TEST_F(FailedExchange, GatesAndCapacityGiveNanWeights) {
  const auto check_gate_fails = [](const auto& gate) {
    check_each_failure(&staged::weights,
                       [&](auto& ranks, const staged& own) { route(ranks, gate, own.logits, own.choices); });
  };
  check_gate_fails(gates::balanced{3});
  check_gate_fails(gates::swipe{});
  check_gate_fails(gates::expert_choice{});
  check_each_failure(&staged::weights, [](auto& ranks, const staged& own) {
    apply_capacity(ranks, {.experts = 4}, own.run(gates::olmoe).choices);
  });
}

TEST_F(FailedExchange, LossesAndTheirGradientsAreNan) {
  const auto check_loss_fails = [](const auto& loss) {
    check_each_failure(&staged::scalar, [&](auto& ranks, const staged& own) {
      compute_loss(ranks, loss, own.logits, own.choices, own.scalar.data());
    });
    check_each_failure(&staged::gradient, [&](auto& ranks, const staged& own) {
      loss_backward(ranks, loss, own.logits, own.choices, 1, own.logits_gradient());
    });
  };
  check_loss_fails(losses::balance{});
  check_loss_fails(losses::z{});
}

}  // namespace
}  // namespace hmoe::test
