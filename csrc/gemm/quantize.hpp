// Quantizers: of activations while serving, and of weights while loading.
#pragma once

#include "xe/xe.hpp"

namespace arc {
using namespace xe;

XE_FN f32 magnitude(f32 x) { return xe::fmax(x, -x); }

// To nearest, ties to even: the sum has no bits left for a fraction.
XE_FN f32 nearest_within(f32 x, f32 low, f32 high) {
  return (min(max(x, low), high) + 0x1.8p23f) - 0x1.8p23f;
}

// Symmetric int8, with a scale per row or a fixed one. A work-group a row.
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
    const In<T> row = x + i64(group_id()) * k;
    f32 values[8], peak = 0.f;
    for (int i = 8 * thread_id(); i < k; i += 8 * thread_count()) {
      load_floats(values, row + i);
    XE_UNROLL for (const f32 v : values) peak = xe::fmax(peak, v == v ? magnitude(v) : kInfinity);
    }
    peak = group_max(peak, local);
    const f32 scale = fixed_scale > 0.f ? fixed_scale : peak / 127.f;
    const f32 inverse = scale > 0.f ? 1.f / scale : 0.f;
    if (thread_id() == 0) scales[group_id()] = scale + 0.f * peak;
    const auto to = reinterpret_cast<Out<u32>>(out + i64(group_id()) * padded_k);
    for (int i = 8 * thread_id(); i < padded_k; i += 8 * thread_count()) {
      u32 words[2] = {};
      if (i < k && peak < kInfinity) {
        load_floats(values, row + i);
        XE_UNROLL for (int j = 0; j < 8; ++j) {
          const i32 code = nearest_within(values[j] * inverse, -128.f, 127.f);
          words[j / 4] |= u32(code & 0xff) << (j % 4 * 8);
        }
      }
      to[i / 4] = words[0];
      to[i / 4 + 1] = words[1];
    }
  }
};

// Symmetric int4 with the scale that minimises each group's squared error, in which a weight counts
// by its magnitude: the plain error is least when outliers are clipped, and that harms a model.
// Each candidate puts the group's extreme value at another level near -8; its codes then get their
// least-squares scale. A sub-group a group.
template <class C>
struct SearchInt4 {
  using T = typename C::T;

  Out<u8> codes;  // [groups, size]
  Out<T> scales;  // [groups]
  In<T> weights;  // [groups, size]
  i32 groups;
  i32 size;  // 32, 64 or 128

  static constexpr int kLocalBytes = 0;
  static constexpr int kMost = 128 / kSubgroupSize;

  XE_FN void run(Local<u8>) const {
    const int group = group_id() * subgroup_count() + subgroup_id();
    if (group >= groups) return;
    const i64 start = i64(group) * size + lane();
    f32 values[kMost], high = 0.f, low = 0.f;
    XE_UNROLL for (int i = 0; i < kMost; ++i) {
      values[i] = i * kSubgroupSize < size ? to_float(weights[start + i * kSubgroupSize]) : 0.f;
      high = xe::fmax(high, values[i]);
      low = xe::fmax(low, -values[i]);
    }
    high = subgroup_max(high);
    low = subgroup_max(low);
    const f32 extreme = high > low ? high : -low;
    f32 scale = 0.f, best = 0.f;
    for (int candidate = 0; extreme != 0.f && candidate < C::kCandidates; ++candidate) {
      const f32 inverse = -(6.5f + 0.25f * candidate) / extreme;
      f32 along = 0.f, squares = 0.f;
      XE_UNROLL for (const f32 value : values) {
        const f32 code = nearest_within(value * inverse, -8.f, 7.f);
        along += magnitude(value) * code * value;
        squares += magnitude(value) * code * code;
      }
      along = subgroup_sum(along);
      const f32 fitted = along / subgroup_sum(squares);
      // The error is that of all-zero codes, less this.
      if (fitted * along > best) best = fitted * along, scale = fitted;
    }
    const T stored = from_float<T>(scale);
    const f32 inverse = to_float(stored) != 0.f ? 1.f / to_float(stored) : 0.f;
    if (lane() == 0) scales[group] = stored;
    XE_UNROLL for (int i = 0; i < kMost; ++i) {
      if (i * kSubgroupSize >= size) break;
      codes[start + i * kSubgroupSize] = 8 + i32(nearest_within(values[i] * inverse, -8.f, 7.f));
    }
  }
};

}  // namespace arc
