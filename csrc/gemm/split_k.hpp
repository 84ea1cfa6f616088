// Split-K for decode-sized GEMMs: how the sub-groups of a work-group share K, and the epilogue that
// adds their partial sums. The partial sums stay in SLM and are added in a fixed order, so results
// are deterministic.
//
// With an activation, the weight has 2n rows, the gate projection and then the up projection, and
// the result is activation(gate) * up. Even sub-groups then compute the gate and odd ones the up
// projection. That needs no more registers than a plain GEMM, and no reordering of the weights.
#pragma once

#include "fused/activations.hpp"

namespace arc {

struct SplitK {
  int activation, gated;

  XE_FN explicit SplitK(int activation)
      : activation(activation), gated(activation != kNoActivation) {}

  // Returns 1 in a sub-group that computes the up projection, and 0 otherwise.
  XE_FN int half() const { return subgroup_id() & gated; }
  // This sub-group's split of K, and the number of splits.
  XE_FN int index() const { return subgroup_id() >> gated; }
  XE_FN int count() const { return subgroup_count() >> gated; }

  // Adds the partial sums of one projection. Sub-group s left its own at partials[s * pitch].
  template <class V>
  XE_FN V total(Local<V> partials, int pitch, int half) const {
    V sum = 0;
    for (int s = half; s < subgroup_count(); s += 1 + gated) sum += partials[s * pitch];
    return sum;
  }

  // Returns output channel `output` of n. `epilogue(weight row, sum)` applies the scales and the
  // bias.
  template <class V, class Epilogue>
  XE_FN f32 result(Local<V> partials, int pitch, int output, int n, Epilogue epilogue) const {
    const f32 first = epilogue(output, total<V>(partials, pitch, 0));
    if (!gated) return first;
    return activate(first, activation) * epilogue(output + n, total<V>(partials, pitch, 1));
  }
};

template <class T>
XE_FN f32 with_bias(f32 sum, In<T> bias, int output) {
  return bias ? sum + to_float(bias[output]) : sum;
}

}  // namespace arc
