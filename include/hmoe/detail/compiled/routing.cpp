// Routing on the host, for hmoe::compiled.
#include <hmoe/detail/host/steps.hpp>
#include <hmoe/detail/host/token_steps.hpp>
#include <hmoe/detail/routing/definitions.hpp>
#include <hmoe/detail/routing/expert_capacity.hpp>
#include <hmoe/detail/routing/instances.hpp>

HMOE_DETAIL_ROUTING_INSTANCES(template, host_backend)
