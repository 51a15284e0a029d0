// A dispatcher's definitions, and all that they need of the host.
#pragma once

#include <hmoe/detail/dispatch/calls/engine_impl.hpp>
#include <hmoe/detail/host/async_queue.hpp>
#include <hmoe/detail/host/device_io.hpp>
#include <hmoe/detail/host/quantize.hpp>
#include <hmoe/detail/host/rows.hpp>
#include <hmoe/detail/host/sharing.hpp>
#include <hmoe/detail/host/steps.hpp>
