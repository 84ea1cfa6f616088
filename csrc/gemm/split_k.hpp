// How the sub-groups of a decode-sized product share K, and the epilogue that adds their sums.
// The sums never leave local memory, and are added in a fixed order, so results repeat.
//
// With an activation the weight has 2n rows, gate then up, and the result is activation(gate) * up.
// Even sub-groups then take the gate and odd ones the up projection, which needs no more registers
// than a plain product and no other order of the weights.
#pragma once

#include "fused/activations.hpp"

namespace arc {

struct SplitK {
  int activation, gated;

  XE_FN explicit SplitK(int activation)
      : activation(activation), gated(activation != kNoActivation) {}

  XE_FN int half() const { return subgroup_id() & gated; }
  XE_FN int index() const { return subgroup_id() >> gated; }
  XE_FN int count() const { return subgroup_count() >> gated; }

  // The sum of one half, where each sub-group's is at parts[subgroup * pitch].
  template <class V>
  XE_FN V total(Local<V> parts, int pitch, int half) const {
    V sum = 0;
    for (int s = half; s < subgroup_count(); s += 1 + gated) sum += parts[s * pitch];
    return sum;
  }

  // One result. `complete(weight row, sum)` applies scales and bias.
  template <class V, class Complete>
  XE_FN f32 result(Local<V> parts, int pitch, int output, int n, Complete complete) const {
    const f32 first = complete(output, total<V>(parts, pitch, 0));
    if (!gated) return first;
    return activate(first, activation) * complete(output + n, total<V>(parts, pitch, 1));
  }
};

template <class T>
XE_FN f32 with_bias(f32 sum, In<T> bias, int output) {
  return bias ? sum + to_float(bias[output]) : sum;
}

}  // namespace arc
