// The activations of gated MLPs.
#pragma once

#include "xe/xe.hpp"

namespace arc {
using namespace xe;

// In the order of vllm_arc.ops.activation.ACTIVATIONS. Only MoE experts use the last.
enum Activation { kNoActivation = -1, kSilu, kGelu, kGeluTanh, kClampedSwiglu };

XE_FN f32 activate(f32 x, int activation) {
  if (activation == kGelu) return 0.5f * x * (1.f + xe::erf(x * 0.70710678f));
  // (1 + tanh(y)) / 2 is the sigmoid of 2y.
  const f32 y = activation == kSilu ? x : 1.59576912f * (x + 0.044715f * x * x * x);
  return x * sigmoid(y);
}

// Returns activation(x) * up. The SwiGLU of gpt-oss clamps both inputs, with comparisons rather
// than min and max so that NaN propagates.
XE_FN f32 gate(f32 x, f32 up, int activation) {
  if (activation != kClampedSwiglu) return activate(x, activation) * up;
  x = x > 7.f ? 7.f : x;
  up = up > 7.f ? 7.f : up < -7.f ? -7.f : up;
  return x * sigmoid(1.702f * x) * (up + 1.f);
}

}  // namespace arc
