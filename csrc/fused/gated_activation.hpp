// The activation of a gated MLP, when it is not fused into the GEMM.
#pragma once

#include "fused/activations.hpp"

namespace arc {

// Computes activation(gate) * up, where x holds the gate and, `up_offset` later, the up projection.
// `groups_per_row` work-groups share a row, and each thread takes kRun consecutive values.
template <class C>
struct GatedActivation {
  using T = typename C::T;

  Out<T> out;  // [rows, width], contiguous
  In<T> x;     // [rows, width] twice
  i64 row_stride;
  i64 up_offset;
  i32 width;
  i32 groups_per_row;
  i32 activation;  // see activations.hpp

  static constexpr int kLocalBytes = 0;
  static constexpr int kRun = C::kRun;

  XE_FN void run(Local<u8>) const {
    const u32 row = u32(group_id()) / groups_per_row;
    const int i = ((group_id() - row * groups_per_row) * thread_count() + thread_id()) * kRun;
    if (i >= width) return;
    f32 gates[kRun], up[kRun];
    load_floats(gates, x + row * row_stride + i);
    load_floats(up, x + row * row_stride + up_offset + i);
    XE_UNROLL for (int j = 0; j < kRun; ++j) up[j] = gate(gates[j], up[j], activation);
    store_floats(out + i64(row) * width + i, up);
  }
};

}  // namespace arc
