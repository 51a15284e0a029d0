/// @file
/// All of hmoe that needs only the standard library and POSIX. Add `<hmoe/cuda.cuh>` for GPUs, and a header
/// of `<hmoe/transport/>` for MPI or NCCL.
#pragma once

#include <hmoe/core/element.hpp>
#include <hmoe/dispatch/balance.hpp>
#include <hmoe/dispatch/dispatcher.hpp>
#include <hmoe/dispatch/membership.hpp>
#include <hmoe/dispatch/pipeline.hpp>
#include <hmoe/dispatch/queries.hpp>
#include <hmoe/dispatch/recovery.hpp>
#include <hmoe/exchange/communicator.hpp>
#include <hmoe/exchange/layout.hpp>
#include <hmoe/exchange/queries.hpp>
#include <hmoe/exchange/work_signal.hpp>
#include <hmoe/host/executor.hpp>
#include <hmoe/host/routing.hpp>
#include <hmoe/transport/threads.hpp>
#include <hmoe/version.hpp>

/// Moves tokens to Mixture-of-Experts experts and back.
namespace hmoe {}
