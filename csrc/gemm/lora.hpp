// LoRA for batches in which every row may have another adapter.
#pragma once

#include "xe/xe.hpp"

namespace arc {
using namespace xe;

// Computes y += B (A x) with each row's own adapter. Each work-group takes kOutputs output channels
// of one row. Its sub-groups first share out the ranks of the shrink, A x, and then its threads
// share out the expand. Repeating the shrink in every work-group of a row saves a launch.
template <class C>
struct Lora {
  using T = typename C::T;

  Out<T> y;              // [rows, n]
  In<T> x;               // [rows, k]; without `a`, [rows, rank]
  In<T> a;               // [adapters, rank, k] or null
  In<T> b;               // [adapters, n, rank]
  In<i64> lora_indices;  // [rows]; negative for none
  i64 y_stride;
  i64 x_stride;
  i32 n;
  i32 k;  // a multiple of 8
  i32 rank;

  static constexpr int kLocalBytes = C::kRank * 4;

  XE_FN f32 dot(In<T> left, In<T> right) const {
    f32 sum = 0.f;
    for (int i = 8 * lane(); i < k; i += 8 * kSubgroupSize) {
      f32 left_values[8], right_values[8];
      load_floats(left_values, left + i);
      load_floats(right_values, right + i);
      XE_UNROLL for (int j = 0; j < 8; ++j) sum += left_values[j] * right_values[j];
    }
    return subgroup_sum(sum);
  }

  XE_FN void run(Local<u8> local) const {
    const u32 blocks = ceil_div(n, C::kOutputs), row = group_id() / blocks;
    const i64 adapter = lora_indices[row];
    if (adapter < 0) return;
    const auto shrunk = reinterpret_cast<Local<f32>>(local);
    const In<T> input = x + row * x_stride;
    for (int r = subgroup_id(); r < rank; r += subgroup_count()) {
      const f32 value = a ? dot(input, a + (adapter * rank + r) * k) : to_float(input[r]);
      if (lane() == 0) shrunk[r] = value;
    }
    barrier();
    const int first = (group_id() - row * blocks) * C::kOutputs, end = min(first + C::kOutputs, n);
    for (int i = first + thread_id(); i < end; i += thread_count()) {
      const In<T> weights = b + (adapter * n + i) * rank;
      f32 sum = to_float(y[row * y_stride + i]);
      for (int r = 0; r < rank; ++r) sum += shrunk[r] * to_float(weights[r]);
      y[row * y_stride + i] = from_float<T>(sum);
    }
  }
};

}  // namespace arc
