// The balancer and the queries, which need no executor, for hmoe::compiled.
#include <hmoe/detail/all_to_all/queries_impl.hpp>
#include <hmoe/detail/dispatch/balance_impl.hpp>
#include <hmoe/detail/dispatch/queries_impl.hpp>
