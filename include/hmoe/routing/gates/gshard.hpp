/// @file
/// GShard's top-2 gate.
#pragma once

namespace hmoe::gates {

/// The top 2, weighted by their softmax. In training the second survives with probability twice its weight.
/// It needs k = 2.
struct gshard {};

}  // namespace hmoe::gates
