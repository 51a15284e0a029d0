// The options of every built-in gate.
#pragma once

#include <hmoe/routing/gates/balanced.hpp>
#include <hmoe/routing/gates/dense_to_sparse.hpp>
#include <hmoe/routing/gates/expert_choice.hpp>
#include <hmoe/routing/gates/gshard.hpp>
#include <hmoe/routing/gates/hash.hpp>
#include <hmoe/routing/gates/k_top_1.hpp>
#include <hmoe/routing/gates/noisy_top_k.hpp>
#include <hmoe/routing/gates/sam.hpp>
#include <hmoe/routing/gates/sparsemixer.hpp>
#include <hmoe/routing/gates/swipe.hpp>
#include <hmoe/routing/gates/switch_top_1.hpp>
#include <hmoe/routing/gates/top_k.hpp>
#include <hmoe/routing/gates/topology_aware.hpp>
#include <hmoe/routing/gates/zero.hpp>
