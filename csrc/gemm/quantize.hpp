// Kernels that quantize activations while serving, and weights while loading.
#pragma once

#include "fused/quantize_row.hpp"

namespace arc {

// Quantizes activations to symmetric int8, with a dynamic scale per row or a static one. Each
// work-group takes one row.
template <class C>
struct QuantizeRows {
  using T = typename C::T;

  Out<i8> out;      // [rows, padded_k]; the padding becomes zero
  Out<f32> scales;  // [rows]; NaN for a row that is not finite
  In<T> x;          // [rows, k], contiguous and aligned
  i32 k;            // a multiple of 8
  i32 padded_k;
  f32 fixed_scale;  // 0 for dynamic

  static constexpr int kLocalBytes = kReduceBytes;

  XE_FN void run(Local<u8> local) const {
    const i64 row = group_id();
    quantize_row<T>(out + row * padded_k, scales + row, x + row * k, k, padded_k, fixed_scale,
                    local);
  }
};

// Quantizes weights to symmetric int4, searching for each group's scale. Each sub-group takes one
// quantization group.
//
// Every candidate maps the group's extreme value to a different level near -8, rounds the weights,
// and fits the least-squares scale to those codes. The candidate with the least squared error wins.
// Each error is weighted by the weight's magnitude, because the unweighted error favours clipping
// outliers, which harms a model.
template <class C>
struct SearchInt4 {
  using T = typename C::T;

  Out<u8> codes;  // [groups, size]
  Out<T> scales;  // [groups]
  In<T> weights;  // [groups, size]
  i32 groups;
  i32 size;  // 32, 64 or 128

  static constexpr int kLocalBytes = 0;
  static constexpr int kLaneValues = 128 / kSubgroupSize;

  // Returns a / b, correctly rounded. An Intel GPU divides by multiplying with a reciprocal, which
  // may be off in the last place. 16-bit weights often lie exactly halfway between two codes, so
  // the GPU would choose other scales than the CPU device, on which accuracy is measured.
  static XE_FN f32 quotient(f32 a, f32 b) {
    const f32 rough = a / b;
    return xe::fma(xe::fma(-rough, b, a), 1.f / b, rough);
  }

  XE_FN void run(Local<u8>) const {
    const int group = group_id() * subgroup_count() + subgroup_id();
    if (group >= groups) return;
    const i64 start = i64(group) * size + lane();
    f32 values[kLaneValues], high = 0.f, low = 0.f;
    XE_UNROLL for (int i = 0; i < kLaneValues; ++i) {
      values[i] = i * kSubgroupSize < size ? to_float(weights[start + i * kSubgroupSize]) : 0.f;
      high = xe::fmax(high, values[i]);
      low = xe::fmax(low, -values[i]);
    }
    high = subgroup_max(high);
    low = subgroup_max(low);
    const f32 extreme = high > low ? high : -low;
    f32 scale = 0.f, best = 0.f;
    for (int candidate = 0; extreme != 0.f && candidate < C::kCandidates; ++candidate) {
      const f32 inverse = quotient(-(6.5f + 0.25f * candidate), extreme);
      f32 correlation = 0.f, squares = 0.f;
      XE_UNROLL for (const f32 value : values) {
        const f32 code = nearest_within(value * inverse, -8.f, 7.f);
        correlation += magnitude(value) * code * value;
        squares += magnitude(value) * code * code;
      }
      correlation = subgroup_sum(correlation);
      const f32 fitted = quotient(correlation, subgroup_sum(squares));
      // The error is a constant less fitted * correlation, so the largest value wins.
      if (fitted * correlation > best) best = fitted * correlation, scale = fitted;
    }
    const T stored = from_float<T>(scale);
    const f32 inverse = to_float(stored) != 0.f ? quotient(1.f, to_float(stored)) : 0.f;
    if (lane() == 0) scales[group] = stored;
    XE_UNROLL for (int i = 0; i < kLaneValues; ++i) {
      if (i * kSubgroupSize >= size) break;
      codes[start + i * kSubgroupSize] = 8 + i32(nearest_within(values[i] * inverse, -8.f, 7.f));
    }
  }
};

}  // namespace arc
