#include "common/gpu.hpp"
#include "replay/rank_layer.hpp"

namespace hmoe::replay {

batch_results run_on_gpu(bench::rank_context& context, const routing_case& input, summation order,
                         dispatch_path path) {
  // The stream lasts as long as the process: after a failure, work may still be stuck on it.
  return run_case(cuda_executor(bench::make_stream()), context, input, order, path);
}

}  // namespace hmoe::replay
