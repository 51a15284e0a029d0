#include "replay/rank_layer.hpp"

namespace hmoe::replay {

batch_results run_on_host(bench::rank_context& context, const routing_case& input, summation order,
                          dispatch_path path) {
  return run_case(host_executor({.threads = context.settings().threads}), context, input, order, path);
}

}  // namespace hmoe::replay
