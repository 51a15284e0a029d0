// Where routing's entry points come from on a GPU: the compiled library, or their definitions.
#pragma once

#include <hmoe/detail/cuda/backend.hpp>

#ifdef __CUDACC__
#include <hmoe/detail/cuda/steps.cuh>  // a custom gate is compiled with its caller either way
#endif

#ifdef HMOE_COMPILED_CUDA
#include <hmoe/detail/routing/instances.hpp>

HMOE_DETAIL_ROUTING_INSTANCES(extern template, cuda_backend)
#else
#include <hmoe/detail/cuda/token_steps.cuh>
#include <hmoe/detail/routing/definitions.hpp>
#endif
