// The balancer, the queries, the work signal and recovery, which need no executor, for hmoe::compiled.
#include <hmoe/detail/all_to_all/queries_impl.hpp>
#include <hmoe/detail/comm/idle_wait_impl.hpp>
#include <hmoe/detail/dispatch/queries_impl.hpp>
#include <hmoe/detail/placement/balance_impl.hpp>
#include <hmoe/detail/recovery/recovery_loop_impl.hpp>
