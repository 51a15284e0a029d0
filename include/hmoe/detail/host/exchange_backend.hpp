// A communicator's definitions, and all that they need of the host.
#pragma once

#include <hmoe/detail/all_to_all/engine_impl.hpp>
#include <hmoe/detail/host/block_copy.hpp>
#include <hmoe/detail/host/device_io.hpp>
#include <hmoe/detail/host/sharing.hpp>
#include <hmoe/detail/host/steps.hpp>
