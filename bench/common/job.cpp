#include "common/job.hpp"

#include <numeric>
#include <span>

namespace hmoe::bench {

algorithm algorithm_named(const std::string& name) {
  for (const algorithm scheme : {algorithm::automatic, algorithm::flat, algorithm::leader, algorithm::rail}) {
    if (name == name_of(scheme)) return scheme;
  }
  refuse("there is no algorithm called ", name, ".");
}

rank_context::rank_context(const job_settings& settings, transport_pointer control, transport_pointer data)
    : settings_(settings),
      control_(std::visit(
          [&](auto* world) {
            return hmoe::make_communicator(host_executor(), *world,
                                           {.timeout = std::chrono::duration<double>(settings.timeout)});
          },
          control)),
      data_(data),
      nodes_(settings.layout.empty() ? control_.topology() : topology::from_sizes(settings.layout)) {
  if (nodes_.ranks() != size())
    refuse("--layout adds up to ", nodes_.ranks(), " ranks, but the job has ", size(), ".");
#if HMOE_WITH_UCX
  if (settings.transport != "ucx") return;
  const auto all_gather = [&](std::span<const std::byte> mine, std::span<std::byte> all) {
    control_.all_gather(vector_view{mine.data(), std::ssize(mine)}, vector_view{all.data(), std::ssize(all)});
  };
  const auto ucx = std::make_shared<ucx_transport>(all_gather, rank(), size(),
                                                   ucx_options{.timeout = time_span(settings.timeout)});
  data_ = ucx.get();
  own_transport_ = ucx;
#endif
}

exchange_options rank_context::exchange(algorithm scheme) const {
  const auto preferred_size = [](auto* world) -> std::int64_t {
    if constexpr (requires { world->features(); })
      return world->features().network_message_bytes;
    else
      return 0;
  };
  const std::int64_t usual = std::visit(preferred_size, data_);
  return {.algorithm = scheme,
          .topology = nodes_,
          .timeout = std::chrono::duration<double>(settings_.timeout),
          .windows = !settings_.no_windows,
          .network_message_bytes = settings_.message_bytes != 0 ? settings_.message_bytes : usual,
          .costs = costs_};
}

std::int64_t rank_context::sum(std::int64_t mine) {
  const std::vector<std::int64_t> all = gather(std::vector{mine});
  return std::accumulate(all.begin(), all.end(), std::int64_t{0});
}

}  // namespace hmoe::bench
