// Routing on a GPU, for hmoe::compiled_cuda.
#include <hmoe/detail/cuda/steps.cuh>
#include <hmoe/detail/cuda/token_steps.cuh>
#include <hmoe/detail/routing/definitions.hpp>
#include <hmoe/detail/routing/instances.hpp>

HMOE_DETAIL_ROUTING_INSTANCES(template, cuda_backend)
