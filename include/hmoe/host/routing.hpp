/// @file
/// Lets gates, capacity and losses run on a `host_executor`.
#pragma once

#include <hmoe/detail/host/routing_instances.hpp>
#include <hmoe/host/executor.hpp>
#include <hmoe/routing/routing.hpp>
