#include "common/gpu.hpp"
#include "doctor/exchange.hpp"

namespace hmoe::doctor {

void check_exchange_on_gpu(bench::transport_pointer transport, const exchange_options& options,
                           findings& found) {
  const bench::gpu_stream gpu;
  check_exchange(gpu.exec, transport, options, found);
}

}  // namespace hmoe::doctor
