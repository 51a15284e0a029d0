// Defines the entry points of routing. Using them also needs a backend's steps and token steps.
#pragma once

#include <hmoe/detail/routing/capacity.hpp>
#include <hmoe/detail/routing/checked_calls.hpp>
#include <hmoe/detail/routing/counts.hpp>
#include <hmoe/detail/routing/gates/balanced.hpp>
#include <hmoe/detail/routing/gates/dense_to_sparse.hpp>
#include <hmoe/detail/routing/gates/expert_choice.hpp>
#include <hmoe/detail/routing/gates/gshard.hpp>
#include <hmoe/detail/routing/gates/hash.hpp>
#include <hmoe/detail/routing/gates/k_top_1.hpp>
#include <hmoe/detail/routing/gates/noisy_top_k.hpp>
#include <hmoe/detail/routing/gates/sam.hpp>
#include <hmoe/detail/routing/gates/sparsemixer.hpp>
#include <hmoe/detail/routing/gates/swipe.hpp>
#include <hmoe/detail/routing/gates/switch_top_1.hpp>
#include <hmoe/detail/routing/gates/top_k.hpp>
#include <hmoe/detail/routing/gates/topology_aware.hpp>
#include <hmoe/detail/routing/gates/zero.hpp>
#include <hmoe/detail/routing/losses/alignment.hpp>
#include <hmoe/detail/routing/losses/balance.hpp>
#include <hmoe/detail/routing/losses/importance_and_load.hpp>
#include <hmoe/detail/routing/losses/z.hpp>
