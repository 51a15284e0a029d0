// CUDA's dispatchers and communicators, for hmoe::compiled_cuda.
#include <hmoe/detail/cuda/engines.cuh>

namespace hmoe::detail {

template class dispatch_engine<cuda_backend>;
template class exchange_engine<cuda_backend>;
template void transpose_blocks(cuda_backend&, block_transpose, const any_view&, const any_view&);

}  // namespace hmoe::detail
