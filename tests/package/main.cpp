// An all-to-all through the packaged headers, on thread ranks or on MPI, and with WHOLE_LAYER a layer too.
#include <array>
#include <cstdint>
#include <stdexcept>
#include <vector>

#include <hmoe/hmoe.hpp>
#ifdef USE_MPI
#include <hmoe/transport/mpi.hpp>
#endif

#ifdef WHOLE_LAYER
/// Each rank's one token chooses the other rank's expert, and expert e adds e to it.
template <class Transport>
void run_layer(Transport& world) {
  const hmoe::host_executor cpu;
  auto moe =
      hmoe::make_dispatcher<float>(cpu, world, {.experts = 2, .top_k = 1, .hidden = 1, .max_tokens = 1});
  const auto other = static_cast<float>(1 - world.rank());
  const std::array logits{1 - other, other};
  std::int32_t id = 0;
  float weight = 0;
  const hmoe::routing routing{.ids = {&id, 1, 1}, .weights = {&weight, 1, 1}};
  hmoe::route(cpu, hmoe::gates::mixtral, hmoe::matrix_view{logits.data(), 1, 2}, routing);

  const float token = 10;
  float output = 0;
  const auto inbox = moe.dispatch(moe.plan(routing), {&token, 1, 1});
  for (const auto [expert, rows] : inbox.by_expert()) rows(0, 0) += static_cast<float>(expert);
  moe.combine(inbox.plan(), inbox.rows(), hmoe::matrix_view{&output, 1, 1});
  if (output != token + other) throw std::runtime_error("the layer's output is wrong");
}
#endif

template <class Transport>
void exchange_ranks(Transport& world) {
  auto ranks = hmoe::make_communicator(hmoe::host_executor{}, world);
  const std::vector<int> sent(world.size(), world.rank());
  std::vector<int> received(world.size());
  ranks.all_to_all(hmoe::vector_view{sent.data(), world.size()},
                   hmoe::vector_view{received.data(), world.size()});
  if (received != std::vector{0, 1}) throw std::runtime_error("the wrong blocks arrived");
#ifdef WHOLE_LAYER
  run_layer(world);
#endif
}

int main() {
#ifdef USE_MPI
  MPI_Init(nullptr, nullptr);
  {
    hmoe::mpi_transport world{MPI_COMM_WORLD};
    exchange_ranks(world);
  }
  MPI_Finalize();
#else
  hmoe::run_thread_ranks(2, exchange_ranks<hmoe::thread_transport>);
#endif
}
