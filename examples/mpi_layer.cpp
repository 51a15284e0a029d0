// A whole Mixture-of-Experts layer on any number of MPI ranks. Expert e multiplies its rows by e.
#include <cmath>
#include <iostream>
#include <random>
#include <vector>

#include <hmoe/hmoe.hpp>
#include <hmoe/transport/mpi.hpp>

constexpr int experts = 16, k = 2, hidden = 64, tokens = 100;  // tokens on each rank

bool layer_is_right() {
  hmoe::mpi_transport world{MPI_COMM_WORLD};
  const hmoe::host_executor cpu;
  auto moe = hmoe::make_dispatcher<float>(
      cpu, world, {.experts = experts, .top_k = k, .hidden = hidden, .max_tokens = tokens});

  std::vector<float> x(tokens * hidden), y(x.size()), logits(tokens * experts), weights(tokens * k);
  std::vector<std::int32_t> ids(tokens * k);
  std::mt19937 random(world.rank());
  for (float& value : x) value = std::normal_distribution<float>()(random);
  for (float& value : logits) value = std::normal_distribution<float>()(random);
  const hmoe::routing routing{.ids = {ids.data(), tokens, k}, .weights = {weights.data(), tokens, k}};

  hmoe::route(cpu, hmoe::gates::mixtral, hmoe::matrix_view{logits.data(), tokens, experts}, routing);
  const auto inbox = moe.dispatch(routing, {x.data(), tokens, hidden});
  for (const auto [expert, rows] : inbox.by_expert()) {
    for (std::int64_t i = 0; i < rows.rows * hidden; ++i) rows.data[i] *= static_cast<float>(expert);
  }
  moe.combine(inbox.plan(), inbox.rows(), hmoe::matrix_view{y.data(), tokens, hidden});

  constexpr float tolerance = 1e-4F;  // float32 rounding
  for (int i = 0; i < tokens * hidden; ++i) {
    const int first = i / hidden * k;
    float expected = 0;
    for (int j = first; j < first + k; ++j) expected += weights[j] * static_cast<float>(ids[j]) * x[i];
    if (!(std::abs(y[i] - expected) < tolerance)) return false;
  }
  return true;
}

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  const bool right = layer_is_right();
  std::cout << (right ? "The output is right.\n" : "The output is WRONG.\n");
  MPI_Finalize();
  return right ? 0 : 1;
}
