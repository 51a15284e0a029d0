#include "alltoall/sweep.hpp"
#include "common/gpu.hpp"

namespace hmoe::bench {

void sweep_on_gpu(rank_context& context, const sweep_settings& settings, const sweep_sink& report) {
  const gpu_stream gpu;
  sweep(context, settings, gpu.exec).run(report);
}

}  // namespace hmoe::bench
