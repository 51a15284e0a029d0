// The transports.
#include <optional>
#include <span>
#include <vector>

#include <hmoe/transport/conformance.hpp>
#if HMOE_WITH_MPI
#include <hmoe/transport/mpi.hpp>
#endif
#if HMOE_WITH_UCX
#include <hmoe/transport/ucx.hpp>
#endif
#if HMOE_WITH_NCCL
#include <hmoe/transport/nccl.hpp>
#endif

#include "callback_transport.hpp"
#include "handles.hpp"

namespace hmoe::c {
namespace {

template <class Transport>
hmoe_transport handle_of(const std::shared_ptr<Transport>& world) {
  Transport* const typed = world.get();
  return {world, [typed] { return detail::erase(*typed); }, [typed] { check_conformance(*typed); },
          world->rank(), world->size()};
}

struct transport_settings {
  explicit transport_settings(const hmoe_transport_options* from)
      : options(read_struct("the transport's options", from)), timeout(read_timeout(options.timeout)) {}

  static std::optional<bool> choice(const char* name, std::int32_t value) {
    detail::require_in_range(name, value, HMOE_AUTOMATIC, HMOE_OFF);
    return value == HMOE_AUTOMATIC ? std::nullopt : std::optional(value == HMOE_ON);
  }

  hmoe_transport_options options;
  detail::time_span timeout;
};

template <class Where>
hmoe_transport make_ucx([[maybe_unused]] const Where& where, [[maybe_unused]] int rank,
                        [[maybe_unused]] int size, [[maybe_unused]] const transport_settings& settings) {
#if HMOE_WITH_UCX
  const char* const name = settings.options.job_name;
  const ucx_options options{settings.timeout, settings.choice("zero_copy", settings.options.zero_copy),
                            name == nullptr ? "" : name};
  return handle_of(std::make_shared<ucx_transport>(where, rank, size, options));
#else
  built_without("UCX");
#endif
}

hmoe_transport make_mpi([[maybe_unused]] const void* comm,
                        [[maybe_unused]] const transport_settings& settings) {
#if HMOE_WITH_MPI
  const mpi_options options{settings.timeout, settings.choice("cuda_aware", settings.options.cuda_aware)};
  return handle_of(
      std::make_shared<mpi_transport>(given("comm", static_cast<const MPI_Comm*>(comm)), options));
#else
  built_without("MPI");
#endif
}

#if HMOE_WITH_NCCL
nccl_options for_nccl(const transport_settings& settings) {
  detail::require_in_range("max_multiprocessors", settings.options.max_multiprocessors, 0, INT32_MAX);
  return {settings.timeout, static_cast<int>(settings.options.max_multiprocessors)};
}

hmoe_transport make_nccl(void* comm, const transport_settings& settings) {
  return handle_of(std::make_shared<nccl_transport>(static_cast<ncclComm_t>(comm), for_nccl(settings)));
}

hmoe_transport make_nccl(const hmoe_transport& other, const transport_settings& settings) {
  struct start_up {
    ncclUniqueId id;
    ncclResult_t status;
  };
  struct with_roll_calls {
    std::shared_ptr<void> owner;
    std::unique_ptr<detail::any_transport> side;
  };
  const nccl_options options = for_nccl(settings);
  start_up mine{{}, ncclSuccess};
  if (other.rank == 0) mine.status = ncclGetUniqueId(&mine.id);
  std::vector<start_up> all(other.size);
  detail::exchange_engine<detail::host_backend>(share_backend(host_executor()), other.erase(),
                                                {.timeout = settings.timeout, .windows = false})
      .all_gather(matrix_view{&mine, 1, 1}, matrix_view{all.data(), 1, other.size});
  detail::check_nccl(all.front().status, "to make an id on rank 0");
  const auto side = std::make_shared<with_roll_calls>(with_roll_calls{other.owner, other.erase()});
  const auto world = make_holding<nccl_transport>(side, all.front().id, other.rank, other.size, options);
  world->use_for_roll_calls(*side->side);
  return handle_of(world);
}
#else
template <class From>
hmoe_transport make_nccl(const From& /*from*/, const transport_settings& /*settings*/) {
  built_without("NCCL");
}
#endif

}  // namespace
}  // namespace hmoe::c

using namespace hmoe::c;

hmoe_status hmoe_transport_create_ucx(const char* address, int32_t rank, int32_t size,
                                      const hmoe_transport_options* options, hmoe_transport** made) {
  return create(made, [&] {
    return make_ucx(std::string(&given("the address", address)), rank, size, transport_settings(options));
  });
}

hmoe_status hmoe_transport_create_ucx_by_gather(hmoe_all_gather_function all_gather, void* user, int32_t rank,
                                                int32_t size, const hmoe_transport_options* options,
                                                hmoe_transport** made) {
  return create(made, [&] {
    require(all_gather != nullptr, "all_gather is a null pointer.");
    const auto gather = [&](std::span<const std::byte> mine, std::span<std::byte> all) {
      check_callback("all_gather", all_gather(user, mine.data(), all.data(), mine.size()));
    };
    return make_ucx(gather, rank, size, transport_settings(options));
  });
}

hmoe_status hmoe_transport_create_mpi(const void* comm, const hmoe_transport_options* options,
                                      hmoe_transport** made) {
  return create(made, [&] { return make_mpi(comm, transport_settings(options)); });
}

hmoe_status hmoe_transport_create_nccl(void* comm, const hmoe_transport_options* options,
                                       hmoe_transport** made) {
  return create(made, [&] { return make_nccl(comm, transport_settings(options)); });
}

hmoe_status hmoe_transport_create_nccl_over(hmoe_transport* other, const hmoe_transport_options* options,
                                            hmoe_transport** made) {
  return create(made,
                [&] { return make_nccl(given("the other transport", other), transport_settings(options)); });
}

hmoe_status hmoe_transport_create_callbacks(const hmoe_transport_callbacks* callbacks,
                                            hmoe_transport** made) {
  return create(made, [&] {
    return handle_of(std::make_shared<callback_transport>(read_struct("the callbacks", callbacks)));
  });
}

hmoe_status hmoe_transport_check(hmoe_transport* transport) {
  return guarded([&] { given("the transport", transport).check(); });
}

hmoe_status hmoe_transport_rank(const hmoe_transport* transport, int32_t* rank, int32_t* size) {
  return guarded([&] {
    given("rank", rank) = given("the transport", transport).rank;
    given("size", size) = transport->size;
  });
}

void hmoe_transport_destroy(hmoe_transport* transport) { delete transport; }
