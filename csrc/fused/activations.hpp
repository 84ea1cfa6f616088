// The activations of gated MLPs.
#pragma once

#include "xe/xe.hpp"

namespace arc {
using namespace xe;

// In the order of vllm_arc.ops.activation.ACTIVATIONS.
enum Activation { kNoActivation = -1, kSilu, kGelu, kGeluTanh };

XE_FN f32 activate(f32 x, int activation) {
  if (activation == kGelu) return 0.5f * x * (1.f + xe::erf(x * 0.70710678f));
  // (1 + tanh(y)) / 2 is the sigmoid of 2y.
  const f32 y = activation == kSilu ? x : 1.59576912f * (x + 0.044715f * x * x * x);
  return x * fast_reciprocal(1.f + fast_exp(-y));
}

}  // namespace arc
