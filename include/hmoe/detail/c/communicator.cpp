// The all-to-all.
#include <span>

#include "handles.hpp"

namespace hmoe::c {

template <class Executor>
using exchange_on = std::shared_ptr<detail::exchange_engine<typename Executor::backend_type>>;

}  // namespace hmoe::c

struct hmoe_communicator {
  hmoe::c::for_either_executor<hmoe::c::exchange_on> any;
};

namespace hmoe::c {
namespace {

any_view byte_row(const void* data, std::int64_t bytes) {
  return matrix_view{static_cast<const std::byte*>(data), 1, bytes};
}

template <class Body>
hmoe_status with_exchange(const hmoe_communicator* communicator, const Body& body) {
  return guarded([&] {
    std::visit([&](const auto& engine) { body(*engine); }, given("the communicator", communicator).any);
  });
}

}  // namespace
}  // namespace hmoe::c

using namespace hmoe::c;

hmoe_status hmoe_communicator_create(hmoe_executor* executor, hmoe_transport* transport,
                                     const hmoe_exchange_options* options, hmoe_communicator** made) {
  return create(made, [&] {
    const hmoe_transport& world = given("the transport", transport);
    return std::visit(
        [&]<class Executor>(const Executor& exec) -> hmoe_communicator {
          return {make_holding<typename exchange_on<Executor>::element_type>(
              world.owner, share_backend(exec), world.erase(), read_exchange(options, world.size))};
        },
        given("the executor", executor).any);
  });
}

hmoe_status hmoe_all_to_all(hmoe_communicator* communicator, const void* send, void* receive, int64_t bytes) {
  return with_exchange(communicator, [&](auto& engine) {
    engine.all_to_all(byte_row(send, bytes), byte_row(receive, bytes));
  });
}

hmoe_status hmoe_all_to_all_v(hmoe_communicator* communicator, const void* send, int64_t send_bytes,
                              const int64_t* send_counts, void* receive, int64_t receive_bytes,
                              int64_t* receive_counts) {
  return with_exchange(communicator, [&](auto& engine) {
    // The engine refuses an empty list on all ranks together.
    const auto by_rank = [&](auto* counts) {
      return std::span(counts, counts == nullptr ? 0 : engine.size());
    };
    engine.all_to_all_v(byte_row(send, send_bytes), by_rank(send_counts), byte_row(receive, receive_bytes),
                        by_rank(receive_counts));
  });
}

hmoe_status hmoe_all_gather(hmoe_communicator* communicator, const void* mine, int64_t my_bytes, void* all,
                            int64_t all_bytes) {
  return with_exchange(communicator, [&](auto& engine) {
    engine.all_gather(byte_row(mine, my_bytes), byte_row(all, all_bytes));
  });
}

hmoe_status hmoe_barrier(hmoe_communicator* communicator) {
  return with_exchange(communicator, [](auto& engine) { engine.barrier(); });
}

hmoe_status hmoe_communicator_synchronize(hmoe_communicator* communicator) {
  return with_exchange(communicator, [](auto& engine) { engine.synchronize(); });
}

void hmoe_communicator_destroy(hmoe_communicator* communicator) { delete communicator; }
