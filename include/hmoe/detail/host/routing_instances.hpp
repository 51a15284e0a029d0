// Where routing's entry points come from on the host: the compiled library, or their definitions.
#pragma once

#include <hmoe/detail/host/steps.hpp>  // a custom gate is compiled with its caller either way

#ifdef HMOE_COMPILED
#include <hmoe/detail/routing/instances.hpp>

// Needed even without the definitions here, since a header-only CUDA backend includes them.
HMOE_DETAIL_ROUTING_INSTANCES(extern template, host_backend)
#else
#include <hmoe/detail/host/token_steps.hpp>
#include <hmoe/detail/routing/definitions.hpp>
#endif
