// The host's dispatchers and communicators, for hmoe::compiled.
#include <hmoe/detail/all_to_all/transpose_impl.hpp>
#include <hmoe/detail/host/dispatch_backend.hpp>
#include <hmoe/detail/host/exchange_backend.hpp>

namespace hmoe::detail {

template class dispatch_engine<host_backend>;
template class exchange_engine<host_backend>;
template void transpose_blocks(host_backend&, block_transpose, const any_view&, const any_view&);

}  // namespace hmoe::detail
